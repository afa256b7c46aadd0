"""Whose operators a host runs, seen without replacing or importing any of them."""

import sys
from contextlib import contextmanager

WATCHED = {
    "longspan.ops.attention.api.attention",
    "longspan.ops.select.api.select_topk",
    "longspan.ops.sparse_mla.api.sparse_mla",
    "longspan.ops.swiglu.api.swiglu7",
    "vllm_omni.diffusion.models.magi2.attention.packed_attention_with_sink",
    "vllm_omni.diffusion.models.magi2.layers.swiglu7",
    "xtuner.v1.ops.sparse_mla.pytorch.torch_dsa_topk_indices",
    "xtuner.v1.ops.sparse_mla.pytorch.torch_sparse_mla",
}


@contextmanager
def watch_calls():
    """Collects "package.function" for each of those that this thread calls."""
    called = set()

    def note(frame, event, _):
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if f"{module}.{function}" in WATCHED:
            called.add(f"{module.partition('.')[0]}.{function}")

    tracer = sys.gettrace()
    sys.settrace(note)
    try:
        yield called
    finally:
        sys.settrace(tracer)
