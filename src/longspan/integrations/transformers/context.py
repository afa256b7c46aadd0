"""`context_group`: every process gets the same whole call, and runs its own share of the tokens through the layers.

The base model's first hook cuts the call down, and its last hook gathers the outputs. Every exchange sums its
gradient over the processes. As each starts its backward pass from the whole loss, their mean gradient is the true one.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from longspan.core.torch_private import outside_graphs
from longspan.integrations.transformers import inputs, plans
from longspan.integrations.transformers.families import decoder_of
from longspan.integrations.transformers.surgery import run_first, run_last
from longspan.parallel import Sharding
from longspan.parallel.dense import by_heads
from longspan.parallel.sharding import checked_peers

DIFFERENT_BATCHES = (
    "the ranks of context_group must pass the same whole batch, and theirs differ. Shard the data over the groups, "
    "not over the ranks of one"
)
_COMPARED = ("input_ids", "attention_mask", "position_ids", "cu_seq_lens_q", "context_targets")


class Group:
    """A model's process group. A copy of the model shares it, since it cannot be copied."""

    def __init__(self, ranks: "dist.ProcessGroup") -> None:
        self.ranks = ranks

    def __deepcopy__(self, memo: Any) -> "Group":
        return self


class Share:
    """This process's tokens of one call, as one row: `[1, tokens, ...]`.

    Spare tokens at its end make it equally long on every process, and never empty. They are copies of the token with
    the largest position, by which some kinds of RoPE choose their frequencies. Nothing reads their results.
    """

    def __init__(self, sharding: Sharding, positions: Tensor) -> None:
        self.sharding, self.shape = sharding, positions.shape
        self.count = sharding.sizes[sharding.rank]
        self.spare = max(sharding.sizes) + 1 - self.count
        places = sharding.split(torch.arange(positions.numel(), device=positions.device))
        self.places = torch.cat([places, positions.flatten().argmax().expand(self.spare)])

    def own(self, x: Tensor, fill: int | None = None) -> Tensor:
        """From `[batch, length, ...]`. The spare tokens get `fill`, if it is given."""
        rows = x.flatten(0, 1).index_select(0, self.places.to(x.device))
        if fill is not None:
            rows[self.count :] = fill
        return rows[None]

    def whole(self, x: Tensor) -> Tensor:
        """The inverse of `own`, from all the processes."""
        return self.sharding.gather(x[0, : self.count]).unflatten(0, self.shape)

    def summed(self, x: Tensor) -> Tensor:
        """The sum of every process's `x`."""
        return Sharding.contiguous(len(self.sharding.sizes), self.sharding.group).gather(x[None]).sum(0)

    @outside_graphs
    def by_heads(
        self, attend: Callable[..., tuple[Tensor, ...]], q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None
    ) -> tuple[Tensor, ...]:
        """`attend(q, k, v, sink)` on whole rows and some of the heads. Tensors are `[batch, length, heads, ...]`."""
        (q, k, v), heads = (x[0, : self.count] for x in (q, k, v)), q.shape[2]
        if missing := -heads % len(self.sharding.sizes):  # heads of zeros make up the number
            k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
            q, k, v = (pad(x, (0, 0, 0, missing)) for x in (q, k, v))
            sink = None if sink is None else pad(sink, (0, missing))

        def on_rows(*tensors: Tensor, sink: Tensor | None) -> list[Tensor]:
            return [x.flatten(0, 1) for x in attend(*(x.unflatten(0, self.shape) for x in tensors), sink)]

        results = by_heads(on_rows, q, k, v, sink, checked_peers(self.sharding))
        return tuple(pad(x[:, :heads], (0, 0) * (x.dim() - 1) + (0, self.spare))[None] for x in results)


class Targets:
    """Takes a call's targets to the base model, which leaves its `Share` here and does not gather its last states."""

    share: Share

    def __init__(self, ids: Tensor) -> None:
        self.ids = ids


def set_group(base: Any, ranks: "dist.ProcessGroup | None") -> None:
    decoder = decoder_of(base)
    decoder.context_group = None if ranks is None else Group(ranks)
    if ranks is not None:
        run_last(decoder, _gather_outputs, with_kwargs=True)
        if decoder is not base:
            run_first(base, _check_same_media)


def check_call(base: Any, given: dict[str, Any]) -> None:
    """Refuse what cannot be shared out, on every process alike."""
    if base.context_group is None:
        return
    if inputs.cache_of(given) is not None or given.get("use_cache"):
        raise ValueError("context_group cannot fill or read a cache; to generate, patch the model again without it")
    if not isinstance(mask := given.get("attention_mask"), Tensor | None):
        raise inputs.unsupported_mask(mask)
    if inputs.has_lora_variant(base, "ALora"):
        raise ValueError("context_group divides a row's tokens, so the model cannot have aLoRA, which counts them")
    if plans.has_absent_layers(base):
        raise ValueError("context_group does not work under pipeline parallelism")
    _check_same_batch(base.context_group.ranks, given)


@outside_graphs
def _check_same_batch(ranks: "dist.ProcessGroup", given: dict[str, Any]) -> None:
    """Embeddings are compared by shape alone, since each process may have rounded its own differently."""
    tokens = inputs.tokens_of(given)
    marks = [torch.tensor(size, device=tokens.device) for size in tokens.shape[:2]]
    for name in _COMPARED:
        x = given[name].ids if isinstance(given.get(name), Targets) else given.get(name)
        marks.append(marks[0] if x is None else _checksum(x.to(tokens.device)))
    _check_same(ranks, torch.stack(marks))


@outside_graphs
def _check_same_media(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A hook on a multimodal model, whose text model sees only the embeddings of the ids and the images."""
    if (group := decoder_of(base).context_group) is None:
        return
    given = [x for name, x in (*enumerate(args), *kwargs.items()) if isinstance(x, Tensor) and name != "inputs_embeds"]
    total = torch.zeros(1, dtype=torch.long, device=(given or [kwargs["inputs_embeds"]])[0].device)
    for x in given:
        total += _checksum(x.detach().float().view(torch.int32) if x.is_floating_point() else x).to(total.device)
    _check_same(group.ranks, total)


def _check_same(ranks: "dist.ProcessGroup", marks: Tensor) -> None:
    everyones = Sharding.contiguous(ranks.size(), ranks).gather(marks[None])
    if (everyones != everyones[0]).any():
        raise ValueError(DIFFERENT_BATCHES)


def _checksum(x: Tensor) -> Tensor:
    places = torch.arange(1, x.numel() + 1, device=x.device)
    return ((x.flatten().long() + 1) * (places * 48_271 % 2_147_483_647).square().remainder(65_521).add(1)).sum()


@outside_graphs
def own_arguments(base: Any, given: dict[str, Any], documents: Tensor | None, balanced: bool) -> tuple[Any, Share]:
    """The call on this process's tokens, but for its mask. `balanced` shares them out by their causal work."""
    tokens, ranks = inputs.tokens_of(given), base.context_group.ranks
    batch, length = tokens.shape[:2]
    if balanced:
        offsets = torch.arange(batch + 1, device="cpu") * length if documents is None else documents
        sharding = Sharding.balanced(offsets, ranks)
    else:
        sharding = Sharding.contiguous(batch * length, ranks)
    positions = given.get("position_ids")
    positions = (torch.arange(length) if positions is None else positions).to(tokens.device)
    axes = positions.expand(positions.shape[0] if positions.dim() == 3 else 1, batch, length)  # images have several
    share = Share(sharding, axes.amax(0))
    positions = torch.stack([share.own(axis) for axis in axes]) if positions.dim() == 3 else share.own(axes[0])
    if (targets := given.get("context_targets")) is not None:
        targets.share = share
    own = {name: share.own(given[name]) for name in ("input_ids", "inputs_embeds") if given.get(name) is not None}
    changes = {"position_ids": positions, "use_cache": False, "return_dict": True, "context_share": share}
    as_tuple = not (base.config.return_dict if given.get("return_dict") is None else given["return_dict"])
    return given | own | changes | {"context_as_tuple": as_tuple}, share


def _gather_outputs(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    if (share := kwargs.get("context_share")) is None:
        return None
    if kwargs.get("context_targets") is None:
        output["last_hidden_state"] = share.whole(output.last_hidden_state)
    if output.get("hidden_states") is not None:
        output["hidden_states"] = tuple(x if x is None else share.whole(x) for x in output.hidden_states)
    if output.get("router_logits") is not None:  # so the stock model's auxiliary loss is the whole batch's
        output["router_logits"] = tuple(share.whole(x[None]).flatten(0, 1) for x in output.router_logits)
    return output.to_tuple() if kwargs["context_as_tuple"] else output
