"""Peak memory of a call, beyond what it returns."""

import torch
from torch.utils._pytree import tree_leaves

from longspan.core.memory import peak_bytes


def temporary_bytes(call, device):
    if device == "cuda":
        call()  # libraries take their own workspaces on first use
    result, peak = peak_bytes(call, torch.device(device))
    return peak - sum(tensor.nbytes for tensor in tree_leaves(result))
