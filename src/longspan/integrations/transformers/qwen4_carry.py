"""What one block of a Qwen4 layer's tokens hands to the next.

The stock layers can already continue from a cache, but a cache is written in place, and gradients cannot cross it.
"""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

State = dict[Any, Any]


def even_parts(length: int, longest: int) -> list[slice]:
    count = max(-(-length // longest), 1)
    return [slice(*pair) for pair in itertools.pairwise(length * number // count for number in range(count + 1))]


class Carry:
    """Stands in for one layer's cache. It changes no tensor, nor the state that it starts from."""

    def __init__(self, earlier: State) -> None:
        self.state = dict(earlier)

    def after_earlier(self, *tensors: Tensor) -> list[Tensor]:
        """Each `[batch, length, ...]` behind the earlier blocks' own. Only the parts are kept."""
        self.state["parts"] = parts = (*self.state.get("parts", ()), tensors)
        return [torch.cat(same, 1) for same in zip(*parts, strict=True)]

    # The rest is what linear attention and the n-gram embeddings ask of a cache.

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.state.get(state_idx)

    def update_conv_state(self, inputs: Tensor, layer_idx: int, state_idx: int, conv_kernel_size: int) -> Tensor:
        joined = torch.cat([self.state[state_idx], inputs], -1) if state_idx in self.state else inputs
        last = joined[..., max(joined.shape[-1] - conv_kernel_size, 0) :]
        self.state[state_idx] = pad(last, (conv_kernel_size - last.shape[-1], 0))  # a copy, which lets `joined` go
        return joined

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.state.get("recurrent")

    def update_recurrent_state(self, state: Tensor, layer_idx: int) -> None:
        self.state["recurrent"] = state

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def is_recording_past(self, layer_idx: int) -> bool:
        """Otherwise a block of one token would update the convolution's state in place."""
        return True
