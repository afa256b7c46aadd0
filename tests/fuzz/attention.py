"""Random cases of attention: packed, padded, decoding, and under a range plan."""

from functools import partial

import torch

import longspan
from tests.attention.cases import rounded_terms
from tests.attention.oracle import dense_mask, masked_attention, masked_probabilities, range_mask
from tests.fuzz.draws import Kind
from tests.support.compare import assert_matches_oracle, sink_terms
from tests.support.roundings import attention_terms, logit_drift

HOPPER_DIMS = ((64, 64), (128, 128), (128, 128), (192, 128), (256, 256), (72, 72), (32, 48), (160, 200))
OTHER_DIMS = (5, 8, 24, 32, 40, 64, 72, 96, 128, 192, 200, 256)


def _traits(draws, dealt):
    usual = dealt.backend == "hopper" or draws.chance(0.7 if dealt.backend is None else 0.2)
    dim = draws.choice(OTHER_DIMS)
    dim, value_dim = (
        draws.choice(HOPPER_DIMS) if usual else (dim, dim if draws.chance(0.4) else draws.choice(OTHER_DIMS))
    )
    return {
        "dim": dim,
        "value_dim": value_dim,
        "heads": (draws.one_of(1, 2, 3), draws.one_of(1, 2, 3, 4, 8)),  # of keys; of queries to each
        "sink": draws.chance(0.6),
        "softcap": dealt.turn % 3 == 0,
        "positive_scale": usual or draws.chance(0.7),
        "deterministic": dealt.turn % 5 == 2,
    }


def _layout_traits(draws, dealt):
    keys = draws.one_of("one sequence", "shared offsets", "offsets", "offsets", "padded", "spans")
    return _traits(draws, dealt) | {"keys": keys, "narrow": draws.chance(0.3)}


def _decoding_traits(draws, dealt):
    heads, keys = (draws.one_of(1, 2), draws.one_of(1, 3, 8, 20, 70)), draws.one_of("one sequence", "offsets", "spans")
    return _traits(draws, dealt) | {"heads": heads, "keys": keys, "narrow": False}


def _model_like(case, inputs, upstream, mask, scale, softcap):
    """Bends the inputs. Returns the comparator's terms and drift."""
    q, k, v, sink = (inputs.get(name) for name in ("q", "k", "v", "sink"))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    case.model.bend(q, k, scale, sink)
    case.model.widen_channels(v)
    probabilities, _ = masked_probabilities(q.double(), k.double(), mask, sink, scale, softcap)
    drift = logit_drift(q, k, scale, softcap)
    if (softcap or 0) > 0 and q.dtype == torch.bfloat16 and case.site.backend in ("hopper", None):
        drift += 2**-11 * min(softcap, logit_drift(q, k, scale) * 2**20)  # the hardware's tanh has 11 bits
    return attention_terms(probabilities, q, k, v, upstream, scale), drift


def _check(case, traits, operator, queries, keys, mask_of, finite=False):
    """`keys` is the shape of their token axes. Unless inputs must be `finite`, those outside any sequence are NaN."""
    key_heads, group = (case.most(count, min(count, 2)) for count in traits.heads)
    if case.layout != "contiguous" or traits.dim % 16 == traits.value_dim % 16 == 0:  # the strides hide the count
        key_heads = case.randint(1, key_heads)
    heads, randn = key_heads * group, partial(case.randn, dtype=traits.dtype)
    inputs = {
        "q": randn(queries, heads, traits.dim),
        "k": randn(*keys, key_heads, traits.dim),
        "v": randn(*keys, key_heads, traits.value_dim),
    }
    if traits.sink:
        shape = case.one_of((heads,), (1, heads), (3, heads))
        inputs["sink"] = case.randn(*shape, gain=2, dtype=case.one_of(torch.float32, traits.dtype))
    scale = traits.dim**-0.5 * case.uniform(0.2, 2)
    options = {
        "scale": case.one_of(None, scale) if traits.positive_scale else case.one_of(0.0, -scale, -scale),
        "softcap": case.one_of(1.5, 5.0, 50.0) if traits.softcap else case.one_of(None, -1.0, 0.0),
    }
    mask = mask_of(inputs["q"], inputs["k"])
    oracle = partial(masked_attention, mask=mask, **options)
    upstream = [case.upstream(queries, heads, traits.value_dim, dtype=traits.dtype), case.upstream(queries, heads)]
    if case.model:
        terms, drift = _model_like(case, inputs, upstream, mask, **options)
    else:
        terms = rounded_terms(oracle, inputs, upstream, options["scale"]) | sink_terms(oracle, inputs, upstream)
        drift = 0.0

    unused = {}
    if not finite:
        members = mask_of(inputs["q"], inputs["k"], causal=False, window=None)
        unused = {"q": ~members.any(1)} | dict.fromkeys("kv", ~members.any(0).view(keys))
    given = {name: case.laid_out(x, unused.get(name)) for name, x in inputs.items()}
    chunk = case.one_of(7, 64, 512) if case.small else 512
    function = case.bind(
        operator, **options, return_lse=True, query_chunk_size=chunk, deterministic=traits.deterministic
    )
    assert_matches_oracle(
        function, oracle, inputs, [case.laid_out(x) for x in upstream], terms, given, case.gain, drift
    )


def _check_sequences(case, traits, query_lengths, key_lengths):
    options = {"causal": case.chance()}
    if traits.narrow:
        options["window"] = (case.size(300, 0), case.size(200, 0))
    else:
        wide, any_size = case.randint(520, 900), case.size(300, 0)
        options["window"] = case.one_of(None, None, (-1, any_size), (wide, any_size), (wide, -1))

    if traits.keys == "one sequence":
        queries, keys = query_lengths[0], (key_lengths[0],)
    else:
        offsets, queries = case.offsets(query_lengths)
        options["cu_seqlens_q"], keys = case.bounds(offsets), (queries + case.one_of(0, 3),)
    if traits.keys == "offsets":
        offsets, *keys = case.offsets(key_lengths)
        options["cu_seqlens_k"] = case.bounds(offsets)
    elif traits.keys in ("padded", "spans"):
        keys = (len(key_lengths), max(key_lengths) + case.randrange(9))
    if traits.keys == "spans":
        starts = [case.randint(0, keys[1] - length) for length in key_lengths]
        options["key_spans"] = case.bounds([[a, a + length] for a, length in zip(starts, key_lengths, strict=True)])

    def operator(**arguments):
        case.arguments |= options
        return longspan.attention(**arguments, **options)

    _check(case, traits, operator, queries, tuple(keys), partial(dense_mask, **options))


def _prefill(case, traits):
    sequences = 1 if traits.keys == "one sequence" else case.randint(1, case.most(5, 2))
    most = case.most(1200 // (sequences + 1), 40)

    def lengths():
        return [0 if case.chance(0.1) else case.size(most) for _ in range(sequences)]

    query_lengths = lengths()
    key_lengths = query_lengths if case.chance(0.3) else lengths()
    _check_sequences(case, traits, query_lengths, key_lengths)


def _decoding(case, traits):
    room = 1 if case.small or traits.heads[1] > 8 else 3  # the oracle copies the keys for each head
    sequences = 1 if traits.keys == "one sequence" else case.randint(1, room + 1)
    most_queries = case.one_of(1, 1, 2, 8, case.most(60, 8))
    query_lengths = [case.randint(1, most_queries)] + [case.randint(0, most_queries) for _ in range(sequences - 1)]
    key_lengths = [case.size(case.most(500 * room, 40), 0) for _ in range(sequences)]
    key_lengths[case.randrange(sequences)] = 512 * sequences + case.size(case.most(1000 * room, 40), 0)
    _check_sequences(case, traits, query_lengths, key_lengths)


def _ranges(case, traits):
    queries, keys = case.size(case.most(700, 40)), case.size(case.most(700, 150))

    def span(length):
        return sorted(case.size(length, 0) for _ in range(2))

    pairs = [[span(queries), span(keys)] for _ in range(case.one_of(1, 2, 5, case.most(40, 3)))]
    if case.chance(0.7):
        pairs.append([[0, queries], span(keys)])
    ranges = case.bounds(pairs).to(case.site.device).unbind(1)
    plan = longspan.plan_ranges(*ranges, queries, keys)

    def operator(**arguments):
        case.arguments["ranges"] = pairs
        return longspan.range_attention(**arguments, plan=plan)

    _check(case, traits, operator, queries, (keys,), lambda q, k: range_mask(*ranges, queries, keys), finite=True)


KINDS = [
    Kind("attention", 24, ("triton", "hopper", None), _layout_traits, _prefill),
    Kind("decoding", 8, ("triton", None, "hopper"), _decoding_traits, _decoding),
    Kind("range_attention", 10, ("triton", "hopper", None), _traits, _ranges),
]
