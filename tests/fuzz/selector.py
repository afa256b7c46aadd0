"""Random cases of the selector."""

import torch

import longspan
from tests.fuzz.draws import Kind
from tests.select.oracle import (
    assert_best_within_rounding,
    assert_scores_within,
    dense_scores,
    score_error_bounds,
    stable_topk,
)
from tests.support.compare import assert_accurate

FP8 = torch.float8_e4m3fn
# Keys: as many as one program chooses among directly; through group maxima; in several panels.
LENGTHS = {"short": (16, 5000), "grouped": (33_000, 50_000), "panels": (131_073, 140_000)}


def _traits(draws, dealt):
    length = ("short", "short", "grouped", "short", "panels", "short")[dealt.turn % 6]
    shapes = [(3, 48), (2, 32), (1, 16)]
    if length == "short":
        shapes += [(32, 128), (32, 128), (64, 128), (16, 64), (5, 7), (128, 256), (20, 200)]
    return {
        "dtype": FP8 if draws.chance(0.25) else dealt.dtype,
        "shape": draws.choice(shapes),
        "length": length,
        "decoding": draws.chance(0.4),
        "wide_lists": length != "panels" and draws.chance(0.3),
        "k_scale": draws.chance(0.4),
        "return_scores": draws.chance(0.6),
        "weight_dtype": draws.one_of(torch.float32, torch.float32, torch.bfloat16),
        "index_dtype": draws.one_of(torch.int32, torch.int64),
    }


def _ranges(case, traits, queries, keys):
    if case.chance():
        starts, ends = case.randint_tensor(-9, keys + 9, 2, queries)
        starts[::2] //= 8
    else:
        offsets = torch.tensor([0, case.randint(0, keys), keys])
        starts, ends = longspan.causal_ranges(offsets, queries, query_offset=max(keys - queries, 0))
    return (x.to(case.site.device, traits.index_dtype) for x in (starts, ends))


def _bend(model, inputs):
    """Powers of two keep small integers exact, and fp8 within its range."""
    q, k = inputs["q"].float(), inputs["k"].float()
    model.widen_channels(q, k)
    k[model.sinks_among(len(k))] *= 4
    inputs |= {"q": q.to(inputs["q"].dtype), "k": k.to(inputs["k"].dtype)}
    if model.negative:
        inputs["weights"].abs_().neg_()


def _select(case, traits):
    (heads, dim), (fewest, most) = traits.shape, (16, 200) if case.small else LENGTHS[traits.length]
    further = 2000 // (heads + 9) if traits.length == "short" else 8
    queries = case.size(case.most(64, 3)) if traits.decoding or case.small else 64 + case.size(further)
    keys = case.size(most, fewest)
    topk = case.size(4096, 2049) if traits.wide_lists else case.one_of(2048, case.size(2048), case.size(100))
    # Small integers sum exactly, so that many scores tie and the ids have one right answer.
    step = 1 if traits.dtype != FP8 and case.chance(0.4) else None
    inputs = {
        "q": case.randn(queries, heads, dim, dtype=traits.dtype, step=step),
        "k": case.randn(keys, dim, dtype=traits.dtype, step=step),
        "weights": case.randn(queries, heads, dtype=traits.weight_dtype, step=step),
    }
    if case.model:
        _bend(case.model, inputs)
    if traits.k_scale:
        inputs["k_scale"] = (2.0 ** case.randint_tensor(-1, 2, keys)).to(case.site.device)
    scale = 0.25 if step else case.one_of(None, case.uniform(0.01, 2))
    starts, ends = _ranges(case, traits, queries, keys)

    given = {name: case.laid_out(x) for name, x in (inputs | {"starts": starts, "ends": ends}).items()}
    options = {"query_chunk_size": case.one_of(None, None, 17, 64), "return_scores": traits.return_scores}
    result = case.bind(longspan.select_topk, topk=topk, scale=scale, **options)(**given)
    ids = result[0] if traits.return_scores else result
    assert ids.shape == (queries, 1, topk) and ids.dtype == torch.int32 and ids.is_contiguous()

    exact = dense_scores(**inputs, scale=scale)
    bounds = score_error_bounds(**inputs, scale=scale) if case.model else None
    if step:
        assert torch.equal(ids, stable_topk(exact, starts, ends, topk)), "ids differ from a stable sort's"
    elif case.model:
        assert_best_within_rounding(ids, exact, starts, ends, 0, bounds)
    else:
        assert_best_within_rounding(ids, exact, starts, ends, 1e-3 if traits.dtype == FP8 else 1e-5)
    if traits.return_scores and case.model:
        assert_scores_within(ids, result[1], exact, bounds)
    elif traits.return_scores:
        chosen = exact[:, None].gather(2, ids.long().clamp(min=0)).masked_fill(ids < 0, -torch.inf)
        precision = FP8 if traits.dtype == FP8 else torch.float32
        assert_accurate(result[1], chosen, chosen, "scores", precision, exact.abs().amax(1, keepdim=True))


KINDS = [Kind("select_topk", 18, ("triton", "hopper", None), _traits, _select)]
