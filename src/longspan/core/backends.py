"""The backends' names, and the limits that all kernels share."""

import os

BACKENDS = (None, "reference", "triton", "hopper")
MAX_TOKENS = 2**30  # kernels add and subtract positions in 32 bits; addresses are 64-bit


def check_backend(backend: object) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, got {backend!r}")


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def limit_obstacle(*limits: tuple[str, int, int]) -> str | None:
    """The first of the (what, size, largest size) limits that is exceeded, in words."""
    for what, size, largest in limits:
        if size > largest:
            return f"kernels take {what} up to {largest}, got {size}"
    return None
