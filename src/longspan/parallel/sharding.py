"""A division of the tokens among the ranks of a process group."""

from typing import TypeAlias

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from longspan.core.checks import check_int
from longspan.core.offsets import check_offsets, ordered_bounds
from longspan.core.torch_private import outside_graphs
from longspan.parallel import collectives
from longspan.parallel.layout import balanced_layout, contiguous_layout

Group: TypeAlias = "dist.ProcessGroup | DeviceMesh | None"


class Sharding:
    """Which tokens each rank holds. Every rank builds it from the same arguments; that takes no collective.

    Build one with `contiguous` or `balanced`, once a batch, and use it in every layer.
    """

    def __init__(self, peers: collectives.Peers) -> None:
        self._peers = peers

    @classmethod
    @outside_graphs
    def contiguous(cls, total_tokens: int, group: Group = None) -> "Sharding":
        """Consecutive tokens in rank order. The first `total_tokens % ranks` ranks hold one more than the others.

        Args:
            total_tokens: over all ranks.
            group: a process group or a one-dimensional device mesh; defaults to the world.

        Returns:
            The sharding, as this rank sees it.
        """
        total_tokens = check_int("total_tokens", total_tokens, 0)
        group = checked_group(group)
        return cls(collectives.Peers(group, group.rank(), contiguous_layout(total_tokens, group.size())))

    @classmethod
    @outside_graphs
    def balanced(cls, cu_seqlens: Tensor, group: Group = None, total_tokens: int | None = None) -> "Sharding":
        """Runs of tokens from all over the batch, so that ranks get even causal work and nearly even token counts.

        Args:
            cu_seqlens: `[B + 1]` offsets of the documents. On a GPU, reading them waits for it.
            group: a process group or a one-dimensional device mesh; defaults to the world.
            total_tokens: over all ranks, those outside the offsets included; defaults to the last offset.

        Returns:
            The sharding, as this rank sees it.
        """
        check_offsets("cu_seqlens", cu_seqlens, None)
        offsets = cu_seqlens.cpu()
        if total_tokens is None:
            total_tokens = max(int(offsets.max()), 0)
        total_tokens = check_int("total_tokens", total_tokens, 0)
        offsets = ordered_bounds(offsets, total_tokens, "cu_seqlens", offsets.device)
        group = checked_group(group)
        return cls(collectives.Peers(group, group.rank(), balanced_layout(offsets, total_tokens, group.size())))

    @property
    def group(self) -> "dist.ProcessGroup":
        """The ranks that share the tokens."""
        return self._peers.group

    @property
    def rank(self) -> int:
        """This process's rank within `group`."""
        return self._peers.rank

    @property
    def sizes(self) -> tuple[int, ...]:
        """Each rank's token count."""
        return self._peers.layout.sizes

    @property
    def total_tokens(self) -> int:
        """The token count over all ranks."""
        return self._peers.layout.total

    @outside_graphs
    def split(self, x: Tensor) -> Tensor:
        """This rank's rows of `x [total_tokens, ...]`, in token order: a view, where they are consecutive."""
        _check_rows("x", x, self.total_tokens, "the sharding's")
        layout = self._peers.layout
        if layout.in_order:
            return x.narrow(0, sum(self.sizes[: self.rank]), self._peers.rows)
        return collectives.take_rows(x, layout.positions(self.rank, x.device))

    @outside_graphs
    def gather(self, x: Tensor) -> Tensor:
        """`[total_tokens, ...]` in token order, from each rank's rows `x`. The backward sums over ranks in float32."""
        return collectives.gather(checked_peers(self, x=x), x)[0]

    def __repr__(self) -> str:
        return f"Sharding(total_tokens={self.total_tokens}, rank={self.rank}, sizes={self.sizes})"


def checked_peers(sharding: Sharding, **tensors: object) -> collectives.Peers:
    """The sharding's peers, once each of `tensors` is seen to hold this rank's rows."""
    if not isinstance(sharding, Sharding):
        raise TypeError(f"sharding must be a longspan.parallel.Sharding, got {type(sharding).__name__}")
    for name, x in tensors.items():
        _check_rows(name, x, sharding._peers.rows, f"rank {sharding.rank}'s")
    return sharding._peers


def _check_rows(name: str, x: object, rows: int, whose: str) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.shape[:1] != (rows,):
        raise ValueError(f"{name} must have a row for each of {whose} {rows} tokens, got shape {list(x.shape)}")


def checked_group(group: Group, name: str = "group") -> "dist.ProcessGroup":
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError(f"{name} needs torch.distributed, which is not initialised: call init_process_group first")
    if group is None:
        group = dist.group.WORLD
    elif isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"{name} must be a one-dimensional DeviceMesh, such as mesh['cp'], got {group.ndim} axes")
        if group.get_coordinate() is None:
            raise ValueError(f"{name} must hold this rank, {dist.get_rank()}, got a mesh of {group.mesh.tolist()}")
        group = group.get_group()
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{name} must be None, or a ProcessGroup or DeviceMesh that holds this rank, got {group!r}")
    return group
