"""Dense attention for Llama and its kin, which keep their own layers.

transformers lets a library register an attention function and a mask function under one name. Our mask function
returns a small `DenseLayout`, which transformers then hands to our attention function in every layer.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import create_masks_for_generate

from longspan.core.torch_private import assert_on_device
from longspan.integrations.transformers import batching_step, context, inputs
from longspan.integrations.transformers.batching_cache import holds_latents
from longspan.integrations.transformers.documents import check_none, check_unnumbered, document_offsets, mark_cache
from longspan.integrations.transformers.families import Options, decoder_of, family_of, installed_release
from longspan.integrations.transformers.records import replaced
from longspan.integrations.transformers.surgery import run_first, run_last
from longspan.ops.attention.api import attention, plan_ranges, range_attention

NAME = "longspan"
NO_GAPS = (
    "batch_invariant does not take padding inside a sliding window, where it takes the place of a document's keys; "
    "pad only before or after a document"
)
_RELEASE = installed_release()


class Compaction(NamedTuple):
    """How `batch * length` slots are reordered so that the real tokens come first."""

    order: Tensor  # the slot at each place
    places: Tensor  # the place of each slot
    counts: Tensor  # [slots + 1]: the real tokens before each slot

    @staticmethod
    def of(real: Tensor) -> "Compaction":
        real = real.flatten()
        counts, slots = pad(real.cumsum(0), (1, 0)), torch.arange(real.shape[0], device=real.device)
        places = torch.where(real, counts[:-1], counts[-1] + slots - counts[:-1])
        return Compaction(torch.empty_like(slots).scatter(0, places, slots), places, counts)


class DenseLayout(NamedTuple):
    """Stands where transformers would put a queries x keys mask."""

    window: tuple[int, int] | None
    slots: int  # in each row of the keys
    rows: Tensor  # [batch + 1] offsets of the batch's rows among the queries
    key_spans: Tensor | None = None  # [batch, 2]: the slots that each row uses, if they are consecutive but not all
    queries: Compaction | None = None  # if they are not consecutive, how to move the padding out of the way
    keys: Compaction | None = None
    gaps: tuple[Tensor, Tensor] | None = None  # queries with padding inside their window; each window's first slot

    @property
    def ndim(self) -> int:
        """`generate` may pass a layout back in as the mask. With 4 axes, transformers takes it for a finished one."""
        return 4


class WholeMask(NamedTuple):
    """Takes a call's mask to the mask function, past a model that sees only this process's tokens, or no cache."""

    shape: torch.Size
    real: Tensor | None

    @property
    def ndim(self) -> int:
        """With any number but 2, transformers leaves a mask as it is."""
        return 4


def layout_from_mask(
    batch_size: int, q_length: int, kv_length: int, q_offset: int | Tensor, kv_offset: int, device: torch.device,
    attention_mask: Any = None, local_size: int | None = None, use_vmap: bool = False, **_: Any,
) -> DenseLayout:  # fmt: skip
    """The mask function. transformers chooses these argument names; `local_size` is a sliding window's length."""
    if isinstance(attention_mask, DenseLayout):
        return attention_mask
    if isinstance(attention_mask, WholeMask):
        (batch_size, q_length), attention_mask = attention_mask
        kv_length = q_length
    if use_vmap:
        raise ValueError("custom mask functions and bidirectional attention are not supported")
    window = None if local_size is None else (local_size - 1, 0)
    layout = DenseLayout(window, kv_length, torch.arange(batch_size + 1, device=device) * q_length)
    end = q_offset + q_length - kv_offset  # a static cache has free slots after it
    if attention_mask is None and (kv_length == q_length or (not isinstance(end, Tensor) and end == kv_length)):
        return layout

    slots = torch.arange(kv_length, device=device).expand(batch_size, -1)
    real = written = slots < end
    if attention_mask is not None:
        known = attention_mask[:, kv_offset : kv_offset + kv_length]
        real = written & pad(known, (0, kv_length - known.shape[1]))
    stops = written.sum(1, keepdim=True)
    starts = stops - real.sum(1, keepdim=True)
    # Only left padding lets a cache be read in place. Finding that out waits for the GPU, so a graph cannot.
    if attention_mask is None or (
        kv_length > q_length and inputs.can_read(real) and torch.equal(real, written & (slots >= starts))
    ):
        return replaced(layout, key_spans=torch.cat([starts, stops], 1))
    own_slots = slots[:, :q_length] + (end - q_length)
    queries = real.gather(1, own_slots)
    layout = replaced(layout, queries=Compaction.of(queries), keys=Compaction.of(real))
    return layout if local_size is None else _with_gaps(layout, queries, own_slots, local_size)


def _with_gaps(layout: DenseLayout, real_queries: Tensor, own_slots: Tensor, size: int) -> DenseLayout:
    """Find the queries that have padding inside their sliding window.

    A stock window spans `size` slots, padding included. With the padding cut out, `size` tokens would reach too far
    back for these queries, so `_across_gaps` computes them separately.
    """
    assert layout.keys is not None
    counts = layout.keys.counts
    row_starts = torch.arange(len(own_slots), device=own_slots.device)[:, None] * layout.slots
    first = row_starts + (own_slots - size + 1).clamp(min=0)
    short = counts[row_starts + own_slots + 1] - counts[first] < size
    affected = (real_queries & short & (counts[first] > counts[row_starts])).flatten()
    if not inputs.can_read(affected):
        assert_on_device(~affected.any(), "in a graph, a sliding window cannot have padding inside it")
        return layout
    rows = affected.nonzero()[:, 0]
    return replaced(layout, gaps=(rows, first.flatten()[rows])) if len(rows) else layout


def dense_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any,
    scaling: float | None = None, dropout: float = 0.0, softcap: float | None = None, s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """The attention function. It takes `[batch, heads, tokens, dim]` and returns `[batch, tokens, heads, dim]`."""
    if "documents" not in kwargs:
        raise ValueError("longspan's attention runs only inside a call of a patched model; call longspan.patch on it")
    step = kwargs.get("batching_step")
    stored = step is not None and holds_latents(module.config)  # transformers then makes no mask
    if not (stored or isinstance(attention_mask, DenseLayout)):
        raise inputs.unsupported_mask(attention_mask)
    if not module.is_causal:
        raise ValueError("bidirectional attention is not supported: a patched model's attention is causal")
    inputs.check_dropout(dropout)

    q, k, v = (inputs.for_matmul(x) for x in (query, key, value))  # RoPE may leave float32
    options: dict[str, Any] = {
        "scale": scaling, "softcap": softcap, "sink": s_aux, "window": None if stored else attention_mask.window,
        "batch_invariant": kwargs["batch_invariant"],
    }  # fmt: skip
    if step is not None:
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        return batching_step.attend(step, module.layer_idx, q, k, v, stored, options)[None], None
    layout, documents, share = attention_mask, kwargs["documents"], kwargs.get("context_share")
    if share is None:
        return _attend(q, k, v, layout, documents, options), None

    def on_whole_rows(q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None) -> tuple[Tensor]:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return (_attend(q, k, v, layout, documents, options | {"sink": sink}),)

    return share.by_heads(on_whole_rows, *(x.transpose(1, 2) for x in (q, k, v)), s_aux)[0], None


def _attend(
    q: Tensor, k: Tensor, v: Tensor, layout: DenseLayout, documents: Tensor | None, options: dict[str, Any]
) -> Tensor:
    inputs.check_slots(k.shape[2], layout.slots)
    (batch, heads, length, _), invariant = q.shape, options["batch_invariant"]
    alike = documents is None and layout.key_spans is None and layout.keys is None
    if alike and (batch == 1 or (length == 1 and not invariant)):
        # The rows are alike, so they can go as more heads of one sequence, which needs no offsets.
        if batch > 1 and options["sink"] is not None:
            options = options | {"sink": options["sink"].tile(batch)}
        out = attention(*(x.flatten(0, 1).transpose(0, 1) for x in (q, k, v)), causal=True, **options)
        return out.view(batch, length, heads, v.shape[3])

    q, k, v = q.transpose(1, 2).flatten(0, 1), k.transpose(1, 2), v.transpose(1, 2)
    offsets = layout.rows if documents is None else documents
    if layout.queries is not None and layout.keys is not None:
        k, v = (x.flatten(0, 1).index_select(0, layout.keys.order) for x in (k, v))
        key_offsets = layout.keys.counts[:: layout.slots] if documents is None else layout.keys.counts[offsets]
        out = attention(
            q.index_select(0, layout.queries.order), k, v,
            cu_seqlens_q=layout.queries.counts[offsets], cu_seqlens_k=key_offsets, causal=True, **options,
        ).index_select(0, layout.queries.places)  # fmt: skip
        if layout.gaps is not None:
            out = _across_gaps(out, q, k, v, layout, offsets, key_offsets, options)
    elif layout.key_spans is None and layout.slots == length:
        out = attention(q, k.flatten(0, 1), v.flatten(0, 1), cu_seqlens_q=offsets, causal=True, **options)
    else:
        out = attention(q, k, v, cu_seqlens_q=offsets, key_spans=layout.key_spans, causal=True, **options)
    return out.unflatten(0, (batch, length))


def _across_gaps(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, layout: DenseLayout, offsets: Tensor, key_offsets: Tensor,
    options: dict[str, Any],
) -> Tensor:  # fmt: skip
    """`out` with `layout.gaps`' queries computed again, each on its own range of the real keys."""
    assert layout.gaps is not None and layout.queries is not None and layout.keys is not None
    (rows, first_slots), real_before = layout.gaps, layout.queries.counts
    following = torch.searchsorted(offsets, rows, right=True)  # the sequence after each query's own
    ends = key_offsets[following] - (real_before[offsets[following]] - real_before[rows + 1])
    starts = torch.maximum(layout.keys.counts[first_slots], key_offsets[following - 1])
    if options["batch_invariant"]:  # ranges have no such form, but padding between documents leaves `out` right
        reached = torch.maximum(ends - 1 - options["window"][0], key_offsets[following - 1])
        check_none(starts != reached, NO_GAPS)
        return out
    each = torch.arange(len(rows), device=rows.device)
    plan = plan_ranges(torch.stack([each, each + 1], 1), torch.stack([starts, ends], 1), len(rows), len(k))
    scoring = {name: options[name] for name in ("scale", "softcap", "sink")}
    return out.index_copy(0, rows, range_attention(q[rows], k, v, plan, **scoring))


def dense_documents(base: Any, given: dict[str, Any]) -> Tensor | None:
    """The offsets of the call's packed documents, if it has any."""
    makes_cache = base.config.use_cache if given.get("use_cache") is None else given["use_cache"]
    makes_cache = makes_cache and not (base.gradient_checkpointing and base.training and torch.is_grad_enabled())
    # Stock models look for documents in the positions only if there is neither a mask nor a cache.
    bare = given.get("attention_mask") is None and inputs.cache_of(given) is None and not makes_cache
    return document_offsets(given, split_at_jumps=bare and _RELEASE >= family_of(base.config).splits_at_jumps_from)


def dense_keywords(base: Any, given: dict[str, Any]) -> dict[str, Any]:
    """What `dense_attention` needs among a call's keywords."""
    return {"documents": dense_documents(base, given), "batch_invariant": base.batch_invariant}


def _pass_documents(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A hook on the base model. It finds the call's packed documents once, for every layer."""
    given = inputs.checked_arguments(base.config, args, kwargs)
    context.check_call(base, given)
    if (step := batching_step.step_of(given)) is not None:
        return args, kwargs | _step_keywords(base, given, step)
    keywords = dense_keywords(base, given)
    if base.context_group is None:
        return args, kwargs | keywords
    # Each process attends over all tokens.
    own, share = context.own_arguments(base, given, keywords["documents"], balanced=False)
    mask = given.get("attention_mask")
    whole = WholeMask(share.shape, None if mask is None else mask.to(share.places.device, torch.bool))
    return (), own | keywords | {"attention_mask": whole}


def _step_keywords(base: Any, given: dict[str, Any], step: batching_step.Step) -> dict[str, Any]:
    """The layers do not get continuous batching's cache, since they would copy all its keys out of it."""
    if base.config._attn_implementation != NAME:
        raise ValueError("continuous batching has replaced a patched model's attention; call longspan.patch again")
    keywords = {"documents": None, "batch_invariant": base.batch_invariant, "batching_step": step}
    if holds_latents(base.config):
        return keywords
    return keywords | {"cache": None, "attention_mask": WholeMask(given["input_ids"].shape, None)}


def _mark_output_cache(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    if (cache := inputs.cache_in(output)) is not None:
        mark_cache(cache, kwargs["documents"], output[0].shape[1])


def _masks_for_generate(**arguments: Any) -> Any:
    """With a static cache, `generate` makes the layouts before the model is called, so the mask is checked here."""
    check_unnumbered(arguments.get("attention_mask"))
    return create_masks_for_generate(**arguments)


def patch_layers(model: Any, options: Options) -> None:
    run_first(decoder_of(model), _pass_documents)
    run_last(decoder_of(model), _mark_output_cache, with_kwargs=True)
    model.create_masks_for_generate = _masks_for_generate


AttentionInterface.register(NAME, dense_attention)
AttentionMaskInterface.register(NAME, layout_from_mask)
