"""The `vllm_omni.general_plugins` entry point, which vLLM-Omni calls in each of its processes, asked or not."""

import logging
import os

# Ray workers inherit only a few prefixes, `OMNI_` among them, and vLLM objects to an unknown `VLLM_` name.
VARIABLE = "OMNI_LONGSPAN"


def load() -> None:
    """Install the adapter if `OMNI_LONGSPAN` is 1; or, without that variable, if `VLLM_PLUGINS` names longspan."""
    named = "longspan" in os.environ.get("VLLM_PLUGINS", "").split(",")
    setting = os.environ.get(VARIABLE, "").strip() or ("1" if named else "0")
    if setting not in ("0", "1"):
        raise ValueError(f"{VARIABLE} must be 1 or 0, got {setting!r}")
    if setting == "1":
        from longspan.integrations import vllm_omni

        vllm_omni.install()
        # Only the loggers under vLLM's own reach the server's log at this level.
        logging.getLogger("vllm.longspan").info("longspan is on for MAGI-2's attention and SwiGLU7")
