"""Random cases of sparse MLA, sparse attention and the indexer loss."""

import math
from functools import partial

import torch

import longspan
from tests.fuzz.draws import Kind
from tests.indexer_loss.cases import exact_lse
from tests.indexer_loss.oracle import dense_loss
from tests.sparse_attention.cases import judged_terms
from tests.sparse_attention.oracle import dense_sparse_attention, key_counts
from tests.sparse_mla.cases import rounded_terms
from tests.sparse_mla.oracle import dense_sparse_mla, id_counts, sparse_probabilities
from tests.support.compare import assert_matches_oracle, sink_terms
from tests.support.roundings import attention_terms, logit_drift


def _ids(case, traits, shape, keys):
    """With repeats, in order or not, and with padding of any value anywhere or only at the end."""
    ids = case.randint_tensor(0, max(keys, 1), *shape)
    if case.chance():
        ids = ids.sort().values
    limits = torch.iinfo(traits.index_dtype)
    padding = case.one_of(-1, -1, keys, limits.min, limits.max)
    if case.chance():
        ids[case.randint_tensor(0, 10, *shape) < case.one_of(1, 5, 9)] = padding
    if case.chance():
        ids[torch.arange(shape[2]) >= case.randint_tensor(0, shape[2] + 1, *shape[:2], 1)] = padding
    return ids.to(case.site.device, traits.index_dtype)


def _keys(case, traits, most, least, count):
    """In float32, a row names a key about twice at most.

    Adding one term hundreds of times repeats one rounding error, which the oracle avoids by multiplying.
    """
    return max(case.size(most, least), count // 2 if traits.dtype == torch.float32 else 0)


def _sink(case, heads):
    return case.randn(*case.one_of((heads,), (1, heads), (2, heads)), gain=2)


def _mla_traits(draws, dealt):
    usual = dealt.backend == "hopper" or draws.chance(0.7 if dealt.backend is None else 0.3)
    value_dim = draws.one_of(512, 512, 256) if usual else draws.one_of(8, 24, 64, 100, 256)
    return {
        "value_dim": value_dim,
        "dim": value_dim + (draws.one_of(64, 64, 32, 0) if usual else draws.one_of(0, 1, 16, 40, 64)),
        "group_heads": draws.one_of(1, 5, 16, 24, 64, 72, 128),
        "groups": draws.one_of(1, 1, 2, 3),
        "decoding": dealt.turn % 2 == 1,
        "sink": draws.chance(0.6),
        "deterministic": draws.chance(0.3),
        "index_dtype": draws.one_of(torch.int32, torch.int64),
    }


def _mla(case, traits):
    group_heads = case.most(traits.group_heads, min(traits.group_heads, 5))
    heads, tiles = traits.groups * group_heads, traits.groups * -(-group_heads // 64)
    if case.small:
        queries, count = case.randint(1, 2), case.size(70)
    elif traits.decoding:  # so few programs that an H100 splits each query's ids
        queries, count = case.size(min(66 // tiles, 16)), case.size(2300, 65)
    else:
        queries, count = 66 // tiles + case.size(40), case.size(400)
    keys, randn = _keys(case, traits, case.most(1500, 50), 1, count), partial(case.randn, dtype=traits.dtype)
    inputs = {"q": randn(queries, heads, traits.dim), "kv": randn(keys, traits.groups, traits.dim)}
    if traits.sink:
        inputs["sink"] = _sink(case, heads)
    ids = _ids(case, traits, (queries, traits.groups, count), keys)
    options = {"scale": traits.dim**-0.5 * case.one_of(1, 1, 1.5, 0.3, -1), "value_dim": traits.value_dim}
    oracle = partial(dense_sparse_mla, indices=ids, **options)
    upstream = [case.upstream(queries, heads, traits.value_dim, dtype=traits.dtype), case.upstream(queries, heads)]
    if case.model:
        q, kv, sink, scale = inputs["q"], inputs["kv"], inputs.get("sink"), options["scale"]
        case.model.bend(q, kv, scale, sink)
        probabilities, _ = sparse_probabilities(q.double(), kv.double(), ids, scale, sink)
        terms = attention_terms(probabilities, q, kv, kv[..., : traits.value_dim], upstream, scale)
        drift = logit_drift(q, kv, scale)
    else:
        terms = rounded_terms(oracle, inputs, upstream, options["scale"]) | sink_terms(oracle, inputs, upstream)
        drift = 0.0

    unused = {"kv": id_counts(ids, keys).sum(0).T == 0}
    given = {name: case.laid_out(x, unused.get(name)) for name, x in inputs.items()}
    function = case.bind(
        longspan.sparse_mla, indices=case.laid_out(ids), **options, return_lse=True, deterministic=traits.deterministic
    )
    assert_matches_oracle(
        function, oracle, inputs, [case.laid_out(x) for x in upstream], terms, given, case.gain, drift
    )


def _runs_traits(draws, dealt):
    return {
        "dims": draws.one_of((256, 256), (128, 128), (192, 128), (64, 256), (72, 72), (41, 24)),
        "group_heads": draws.one_of(1, 3, 8, 12, 16, 24, 72),
        "groups": draws.one_of(1, 2, 3),
        "block_size": draws.one_of(1, 1, 3, 4, 4, 16, 70),
        "ends": draws.chance(0.7),
        "decoding": dealt.turn % 2 == 1,
        "sink": draws.chance(),
        "deterministic": draws.chance(0.3),
        "index_dtype": draws.one_of(torch.int32, torch.int64),
    }


def _runs(case, traits):
    groups, block_size, (dim, value_dim) = traits.groups, traits.block_size, traits.dims
    heads = groups * case.most(traits.group_heads, min(traits.group_heads, 5))
    if case.small:
        queries, places = case.randint(1, 2), case.size(70)
    else:  # an H100 splits the ids of up to 132 rows
        queries, places = (case.size(16), case.size(2300)) if traits.decoding else (132 + case.size(40), case.size(400))
    count = -(-places // block_size)
    keys, randn = _keys(case, traits, case.most(1500, 50), 1, places), partial(case.randn, dtype=traits.dtype)
    inputs = {"q": randn(queries, heads, dim), "k": randn(keys, groups, dim), "v": randn(keys, groups, value_dim)}
    if traits.sink:
        inputs["sink"] = _sink(case, heads)
    named = {"indices": _ids(case, traits, (queries, case.one_of(1, groups), count), keys)}
    if traits.ends:
        named["ends"] = case.randint_tensor(-2, 2 * keys, queries).to(case.site.device, traits.index_dtype)
    options = {"block_size": block_size, "scale": dim**-0.5 * case.one_of(1, 1, 1.5, 0.3, -1)}
    upstream = [case.upstream(queries, heads, value_dim, dtype=traits.dtype), case.upstream(queries, heads)]
    if case.model:
        case.model.bend(inputs["q"], inputs["k"], options["scale"], inputs.get("sink"))
    drift = logit_drift(inputs["q"], inputs["k"], options["scale"]) if case.model else 0.0

    unseen = key_counts(keys, **named, block_size=block_size).sum(0).T.expand(-1, groups) == 0
    given = {name: case.laid_out(x, unseen if name in "kv" else None) for name, x in inputs.items()}
    placed = {name: case.laid_out(x) for name, x in named.items()} | {"deterministic": traits.deterministic}
    function = case.bind(longspan.sparse_attention, **placed, **options, return_lse=True)
    oracle = partial(dense_sparse_attention, **named, **options)
    terms = judged_terms(inputs, upstream, **named, **options)
    assert_matches_oracle(
        function, oracle, inputs, [case.laid_out(x) for x in upstream], terms, given, case.gain, drift
    )


def _loss_traits(draws, dealt):
    odd = (5, 48) if dealt.backend == "hopper" else (5, 40)
    return {
        "indexer": draws.one_of((32, 128), (64, 128), (2, 32), (3, 48), (19, 24), (70, 64), (4, 200)),
        "attention": draws.one_of((64, 576), (16, 576), (1, 16), odd, (72, 64)),
        "given": draws.one_of("sink", "lse", "neither"),
        "deterministic": draws.chance(0.3),
        "index_dtype": draws.one_of(torch.int32, torch.int64),
        "whole_sixteens": draws.chance(),  # of ids in a row, which shows in strides
    }


def _check_loss(case, traits, queries, keys, selection, used):
    # In eighths the indexer's dots are exact, so that rounding cannot open or close a ReLU.
    heads, dim = case.most(traits.indexer[0], min(traits.indexer[0], 3)), traits.indexer[1]
    trained = {
        "index_q": case.randn(queries, heads, dim, dtype=traits.dtype, step=1 / 8),
        "index_k": case.randn(keys, dim, dtype=traits.dtype, step=1 / 8),
        "weights": case.randn(queries, heads, gain=heads**-0.5),
    }
    fixed = {
        "q": case.randn(queries, *traits.attention, dtype=traits.dtype),
        "kv": case.randn(keys, 1, traits.attention[1], dtype=traits.dtype),
        "scale": traits.attention[1] ** -0.5 * case.one_of(1, 2, -1),
        "index_scale": case.one_of(None, dim**-0.5 * case.uniform(0.3, 2)),
        **selection,
    }
    if traits.given != "neither":
        fixed["sink"] = _sink(case, traits.attention[0])
    drift = 0.0
    if case.model:
        case.model.bend(fixed["q"], fixed["kv"], fixed["scale"], fixed.get("sink"))
        case.model.widen_channels(trained["index_k"], factor=4)
        if case.model.negative:
            trained["weights"].abs_().neg_()
        drift = logit_drift(fixed["q"], fixed["kv"], fixed["scale"])
    options = fixed | {"lse": exact_lse(fixed), "sink": None} if traits.given == "lse" else fixed

    def placed(arguments):
        unused = dict.fromkeys(("index_k", "kv"), ~used)
        return {name: case.laid_out(x, unused.get(name)) if torch.is_tensor(x) else x for name, x in arguments.items()}

    function = case.bind(longspan.indexer_loss, **placed(options), deterministic=traits.deterministic)
    # A loss is the float32 difference of two sums of about log(keys), which shows beside float32's own floor.
    terms = {"result 0": torch.tensor(math.log(keys), device=case.site.device)} if traits.dtype == torch.float32 else {}
    assert_matches_oracle(  # as a column, so that each row's loss is judged on its own
        lambda **leaves: function(**leaves)[:, None],
        lambda **leaves: dense_loss(**leaves, **fixed)[:, None],
        trained,
        [case.upstream(queries, 1)],
        terms,
        placed(trained),
        case.gain,
        drift,
    )


# A row with one key has a loss and gradients of exactly 0, against which no rounding is small. The comparator
# then goes by the tensor's typical size, so in both stages every second row has many keys.
def _sparse_loss(case, traits):
    count = 16 * case.size(case.most(40, 4)) + (0 if traits.whole_sixteens else case.randint(1, 15))
    queries, keys = case.size(case.most(150, 4), 3), _keys(case, traits, case.most(1200, 50), 16, count)
    ids = _ids(case, traits, (queries, 1, count), keys)
    ids[::2, 0, -12:] = case.randint_tensor(0, keys, len(ids[::2]), 12).to(ids)
    _check_loss(case, traits, queries, keys, {"indices": ids}, id_counts(ids, keys).sum((0, 1)) > 0)


def _dense_loss(case, traits):
    queries, keys = case.size(case.most(300, 20), 3), case.size(case.most(700, 50), 16)
    starts, ends = case.randint_tensor(-5, keys + 5, 2, queries)
    if case.chance():  # causal
        starts, ends = torch.full_like(starts, case.randrange(keys // 2)), torch.arange(queries) + keys - queries + 1
    starts[::2].clamp_(max=keys - 12)
    ends[::2] = ends[::2].maximum(starts[::2].clamp(min=0) + 12)
    starts, ends = (x.to(case.site.device, traits.index_dtype) for x in (starts, ends))
    key = torch.arange(keys, device=case.site.device)[:, None]
    _check_loss(case, traits, queries, keys, {"starts": starts, "ends": ends}, ((key >= starts) & (key < ends)).any(1))


KINDS = [
    Kind("sparse_mla", 16, ("triton", "hopper", None), _mla_traits, _mla),
    Kind("sparse_attention", 12, ("triton", None), _runs_traits, _runs),
    Kind("sparse_indexer_loss", 9, ("triton", "hopper", None), _loss_traits, _sparse_loss),
    Kind("dense_indexer_loss", 7, ("triton", None), _loss_traits, _dense_loss),
]
