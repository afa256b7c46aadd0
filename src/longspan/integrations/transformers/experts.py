"""Routed experts on transformers' grouped products, with fewer passes over the experts' wide rows.

A routing weight multiplies its row ahead of the down projection, where the row is narrower. The backward pass then has
no use for that projection's result, which is neither kept nor, in a compiled layer, computed again.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe


def _gathered(x: Tensor, sources: Tensor) -> Tensor:
    """Row `i` is the sum of the rows `sources[i]`."""
    rows = x.index_select(0, sources.flatten())
    return rows if sources.shape[1] == 1 else rows.unflatten(0, sources.shape).sum(1, dtype=x.dtype)


class _Routed(torch.autograd.Function):
    """Row `j` goes to the rows `targets[j]`. So the gradient is a gather too, where autograd's would be a scatter."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        return _gathered(x, sources)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _gathered(grad, *ctx.saved_tensors), None, None


class GroupedExperts(nn.Module):
    """`class Experts(GroupedExperts, stock.Experts)`, for gated experts without biases."""

    if TYPE_CHECKING:  # weights come from the stock class

        def __getattr__(self, name: str) -> Any: ...

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        implementation = self.config._experts_implementation
        if implementation == "auto":
            implementation = moe.get_best_experts_implementation(self, hidden_states, top_k_index)
        # Expert parallelism leaves rows without an expert, and in float16 a weighted row could leave the range.
        if implementation != "grouped_mm" or self._is_expert_parallel or self.down_proj.dtype == torch.float16:
            return super().forward(hidden_states, top_k_index, top_k_weights)

        experts, choices = top_k_index.flatten().sort()
        numbers = torch.arange(self.num_experts, dtype=experts.dtype, device=experts.device)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        token_of_row = (choices // top_k_index.shape[1])[:, None]
        rows = torch.arange(len(choices), device=choices.device)
        rows_of_token = torch.empty_like(rows).scatter(0, choices, rows).view_as(top_k_index)

        gate_up = moe._grouped_mm(_Routed.apply(hidden_states, token_of_row, rows_of_token), self.gate_up_proj.mT, ends)
        weighted = self._apply_gate(gate_up) * top_k_weights.flatten().index_select(0, choices)[:, None]
        out = _Routed.apply(moe._grouped_mm(weighted, self.down_proj.mT, ends), rows_of_token, token_of_row)
        return out.to(hidden_states.dtype)


def replace_experts(model: nn.Module, replacement: type[GroupedExperts]) -> None:
    """Experts that something else has replaced or wrapped are left as they are."""
    for module in model.modules():
        if type(module) is replacement.__bases__[-1]:
            module.__class__ = replacement
