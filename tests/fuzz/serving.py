"""Random cases of the paged operators, and of batch invariance."""

import torch

import longspan
from tests.fuzz.attention import OTHER_DIMS
from tests.fuzz.draws import Kind
from tests.invariance import checks as invariant
from tests.invariance.batches import assert_same_bits, steps
from tests.paged import checks as paged
from tests.paged.cases import FP8, index_bytes, latent_bytes
from tests.support.compare import assert_identical
from tests.support.sites import Site


def _run(case, check, **arguments):
    """The check draws its values from the case, and its pages from torch's generator."""

    class Drawing(Site):
        randn = staticmethod(case.randn)

    case.arguments = arguments
    torch.manual_seed(case.getrandbits(63))
    check(Drawing(*case.site), **arguments, arrange=case.laid_out)


def _traits(draws, dealt):
    return {
        "size": draws.one_of(16, 16, 32, 64, 256),
        "heads": (draws.one_of(1, 2, 3), draws.one_of(1, 2, 3, 8, 20)),  # of keys; of queries to each
        "dims": draws.one_of((64, 64), (128, 128), (192, 128), (draws.choice(OTHER_DIMS), draws.choice(OTHER_DIMS))),
        "many_heads": draws.one_of(1, 5, 16, 32, 64, 72),
        "sink": draws.chance(),
        "softcap": draws.one_of(None, None, 5.0),
        "negative_scale": draws.chance(0.2),
        "quantised": dealt.turn % 2 == 0,
        "decoding": draws.chance(0.4),
        "block_size": draws.one_of(1, 3, 4, 16),
    }


def _heads(case, traits):
    key_heads, group = (case.most(count, min(count, 2)) for count in traits.heads)
    return key_heads * group, key_heads


def _many_heads(case, traits):
    return case.most(traits.many_heads, min(traits.many_heads, 2))


def _lengths(case, most, least):
    return [case.size(case.most(most, 40), least) for _ in range(case.randint(1, case.most(4, 2)))]


def _queries(case, traits, lengths):
    """A sequence may have none, or more than it has keys."""
    if traits.decoding:
        return None
    return [case.size(case.most(70, 3), int(place == 0)) for place in range(len(lengths))]


def _logits(case, traits):
    scale = traits.dims[0] ** -0.5 * case.uniform(0.2, 2)
    return {"scale": -scale if traits.negative_scale else case.one_of(None, scale), "softcap": traits.softcap}


def _attention(case, traits):
    lengths, heads = _lengths(case, 1500, 0), _heads(case, traits)
    options = _logits(case, traits) | {"causal": case.chance(), "sink": case.randn(heads[0]) if traits.sink else None}
    options["window"] = case.one_of(None, None, (case.size(case.most(700, 30), 0), case.one_of(-1, 0, 2)))
    _run(
        case, paged.check_attention, lengths=lengths, queries=_queries(case, traits, lengths),
        dtype=traits.dtype, size=traits.size, heads=heads, dims=traits.dims, **options,
    )  # fmt: skip


def _select(case, traits):
    lengths = _lengths(case, case.one_of(500, 500, 5000, 20_000), 1)
    _run(
        case, paged.check_select, lengths=lengths, queries=_queries(case, traits, lengths),
        form="bytes" if traits.quantised else "copies", topk=case.one_of(2048, case.size(2048), case.size(30)),
        size=traits.size, outside=0 if traits.decoding or case.small else case.randrange(3),
        heads=_many_heads(case, traits), query_chunk_size=case.one_of(None, None, 17),
    )  # fmt: skip


def _sparse_mla(case, traits):
    _run(
        case, paged.check_sparse_mla, quantised=traits.quantised, dtype=traits.dtype,
        queries=case.size(case.most(16 if traits.decoding else 200, 2), 2), count=case.size(case.most(150, 40)),
        heads=_many_heads(case, traits), size=traits.size,
    )  # fmt: skip


def _write(case, traits):
    """The cache lies among other memory, none of which may change."""
    pages, size, latents = case.randint(1, 5), traits.size, case.chance()
    tokens, dim = case.size(min(pages * size, case.most(300, 9)), 0), 576 if latents else 128
    rows = case.randn(tokens, dim if traits.quantised else traits.dims[0], dtype=traits.dtype, gain=case.gain or 1.0)
    slots = torch.randperm(pages * size, generator=case.generator)[:tokens]
    inside = case.randint_tensor(0, 4, tokens) > 0
    slots[~inside] = case.one_of(-1, pages * size, 2**31 - 1, -(2**31))
    options, backend = {} if latents else {"rotate": case.chance()}, case.site.backend

    if not traits.quantised:
        parts, packed = [rows], torch.clone
    elif latents:
        codes, scales = longspan.quantize_fp8(rows[:, :512].unflatten(1, (4, 128)), rotate=False, backend=backend)
        parts, packed = [codes.flatten(1), scales, rows[:, 512:].bfloat16()], latent_bytes
    else:
        parts, packed = longspan.quantize_fp8(rows, **options, backend=backend), index_bytes
    old = [case.randn(pages, size, *x.shape[1:], dtype=x.dtype) for x in parts]
    cache = case.laid_out(packed(*old))
    memory = cache.new_empty(0).set_(cache.untyped_storage())
    expected = memory.clone()
    for whole, new in zip(old, parts, strict=True):
        whole, new = (x.view(torch.uint8) if x.dtype == FP8 else x for x in (whole, new))
        whole.flatten(0, 1)[slots[inside]] = new[inside]
    expected.as_strided(cache.shape, cache.stride(), cache.storage_offset()).copy_(packed(*old))

    names = ("latent_pages", "kv") if latents else ("index_pages", "k")
    write = case.bind(longspan.paged.write_latents if latents else longspan.paged.write_index_keys, **options)
    write(**dict(zip(names, (cache, case.laid_out(rows)), strict=True)), slots=case.bounds(slots.tolist()))
    assert_identical(memory.view(torch.uint8), expected.view(torch.uint8))


def _served(case, traits, most):
    """Some sequences, and batches of their tokens."""
    lengths = [case.size(case.most(most, 7)) for _ in range(case.randint(1, case.most(4, 2)))]
    batches = steps(case.site, lengths, 1 if traits.decoding else max(lengths), case.most(3, 1), case.getrandbits(32))
    return {"lengths": lengths, "steps": list(batches), "size": traits.size, "dtype": traits.dtype}


def _invariant_attention(case, traits):
    mask = case.one_of({"causal": True}, {"window": (case.size(case.most(300, 4), 0), 0)})
    _run(
        case, invariant.check_attention, **_served(case, traits, 900),
        heads=_heads(case, traits), dims=traits.dims, options=_logits(case, traits) | mask,
    )  # fmt: skip


def _invariant_sparse_layer(case, traits):
    dims = (576, 512) if case.site.backend == "hopper" or not (case.small or traits.sink) else (48, 32)
    _run(
        case, invariant.check_sparse_layer, **_served(case, traits, 700), index_heads=_many_heads(case, traits),
        heads=_heads(case, traits)[0], dims=dims, topk=case.size(case.most(300, 5)),
    )  # fmt: skip


def _invariant_sparse_attention(case, traits):
    """Some of a batch's rows, laid out otherwise, with their runs spelled out as keys among new padding."""
    (heads, groups), (dim, value_dim), block = _heads(case, traits), traits.dims, traits.block_size
    tokens, keys, runs = case.size(case.most(200, 3)), case.size(900), case.size(case.most(700, 90) // block)
    q = case.randn(tokens, heads, dim, dtype=traits.dtype)
    k, v = (case.randn(keys, groups, size, dtype=traits.dtype) for size in (dim, value_dim))
    ids = case.randint_tensor(-3, keys + 3, tokens, case.one_of(1, groups), runs).to(q.device)
    ends = case.randint_tensor(0, 2 * keys, tokens).to(q.device)
    sink = case.randn(heads) if traits.sink else None
    attend = case.bind(longspan.sparse_attention, sink=sink, return_lse=True, batch_invariant=True)
    whole = attend(q=q, k=k, v=v, indices=ids, block_size=block, ends=ends)

    named = (ids.where(ids >= 0, keys)[..., None] + torch.arange(block, device=q.device)).flatten(2)
    rows = case.site.ints(case.sample(range(tokens), case.size(tokens)))
    torch.manual_seed(case.getrandbits(63))
    named = invariant.with_holes(named.where(named < ends[:, None, None], -1)[rows]).expand(-1, groups, -1)
    given = {"q": q[rows], "k": k, "v": v, "indices": named}
    assert_same_bits(attend(**{name: case.laid_out(x) for name, x in given.items()}), whole, rows)


PORTABLE, ALL = ("triton", None), ("triton", "hopper", None)
KINDS = [
    Kind("paged_attention", 8, PORTABLE, _traits, _attention),
    Kind("paged_select_topk", 6, ALL, _traits, _select),
    Kind("paged_sparse_mla", 6, ALL, _traits, _sparse_mla),
    Kind("paged_write", 6, PORTABLE, _traits, _write),
    Kind("invariant_attention", 8, PORTABLE, _traits, _invariant_attention),
    Kind("invariant_sparse_layer", 3, ALL, _traits, _invariant_sparse_layer),
    Kind("invariant_sparse_attention", 3, PORTABLE, _traits, _invariant_sparse_attention),
]
