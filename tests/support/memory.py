"""A call's peak memory, and taking turns with a GPU's."""

import contextlib
import fcntl
import gc
import os
import tempfile
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

from longspan.core.memory import peak_bytes


def temporary_bytes(call, device):
    if device == "cuda":
        call()  # libraries take their own workspaces on first use
    result, peak = peak_bytes(call, torch.device(device))
    return peak - sum(tensor.nbytes for tensor in tree_leaves(result))


@contextlib.contextmanager
def large_allocation(device, gibibytes):
    """Parallel workers share one GPU, so only one at a time may take a large part of it."""
    if device == "cpu":
        yield
        return
    if torch.cuda.mem_get_info()[1] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of GPU memory")
    with Path(tempfile.gettempdir(), f"longspan-tests-{os.getuid()}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            gc.collect()
            torch.cuda.empty_cache()
