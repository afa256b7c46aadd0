"""The selector's ids and scores against a stable sort of dense scores."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import longspan
from longspan.ops.select import configs
from tests.select.cases import everywhere, exact_operands, operands, select_given_scores
from tests.select.oracle import (
    assert_best_within_rounding,
    assert_scores_within,
    dense_scores,
    score_error_bounds,
    stable_topk,
)
from tests.support.compare import assert_identical
from tests.support.sites import on


@pytest.fixture
def few(site, monkeypatch):
    """The interpreter's time goes by rows. There, this cuts a count to 5 rows that take the same scoring kernel."""

    def cut(queries):
        if site != ("triton", "cpu"):
            return queries
        if queries > configs.DECODE_QUERIES:
            monkeypatch.setattr(configs, "DECODE_QUERIES", 0)
        return min(queries, 5)

    return cut


def check_exact(site, inputs, starts, ends, topk, **options):
    ids = longspan.select_topk(*inputs, starts, ends, topk, backend=site.backend, **options)
    assert ids.dtype == torch.int32 and ids.is_contiguous()
    assert torch.equal(ids, stable_topk(dense_scores(*inputs, scale=1.0), starts, ends, topk))


def check_given(site, scores, ranges, topk, kind="random"):
    starts, ends = site.ints(ranges).unbind(1)
    ids, id_scores = select_given_scores(site, scores, starts, ends, topk, return_scores=True)
    assert torch.equal(ids, stable_topk(scores.expand(len(starts), -1), starts, ends, topk))
    expected = scores.to(site.device)[ids.long()]
    assert torch.equal(id_scores, expected.masked_fill(expected.isnan() | (ids < 0), -torch.inf))
    if site != ("triton", "cpu") or kind == "random":  # the interpreter is slow, and values do not pick this path
        assert torch.equal(ids, select_given_scores(site, scores, starts, ends, topk))


@everywhere
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("queries", [9, 70])
def test_random_scores(site, dtype, queries, few):
    queries = few(queries)
    inputs = operands(site, queries, 1500, 4, 128, dtype)
    k_scale = site.randn(1500).abs() if dtype.itemsize == 1 else None
    starts, ends = longspan.causal_ranges(site.ints([0, 31, 1495, 1499]), queries, query_offset=1500 - queries)
    ids, scores = longspan.select_topk(
        *inputs, starts, ends, 100, k_scale=k_scale, return_scores=True, backend=site.backend
    )
    exact = dense_scores(*inputs, k_scale=k_scale)
    tolerance = 1e-3 if dtype.itemsize == 1 else 1e-5
    assert_best_within_rounding(ids, exact, starts, ends, tolerance)
    assert scores.dtype == torch.float32 and torch.equal(scores == -torch.inf, ids < 0)
    error = (scores - exact[:, None].gather(2, ids.long().clamp(min=0))).where(ids >= 0, 0).abs()
    assert (error[:, 0] <= tolerance * exact.abs().amax(1, keepdim=True)).all()


@everywhere
@pytest.mark.parametrize(("heads", "dim"), [(16, 32), (3, 48), (1, 5), (128, 256)])
@pytest.mark.parametrize("queries", [1, 63, 65])
def test_unusual_shapes(site, heads, dim, queries, few):
    queries = queries if heads == 3 else few(queries)  # one shape keeps the tiles' edges everywhere
    inputs = exact_operands(site, queries, 131, heads, dim, torch.bfloat16)
    check_exact(site, inputs, *longspan.causal_ranges(site.ints([0, 131]), queries, query_offset=131 - queries), 70)


def hostile_scores(kind, keys):
    position = torch.arange(keys, dtype=torch.float32)
    return {
        "random": lambda: torch.randn(keys),
        "crowded": lambda: 10 + torch.randperm(keys) * (0.01 / keys),
        "ascending": lambda: position,
        "descending": lambda: -position,
        "periodic": lambda: torch.where(position % 4096 == 0, 1e6, torch.rand(keys)),
        "equal": lambda: torch.full((keys,), 3.0),
        "few_values": lambda: torch.randint(-2, 3, (keys,)).float(),
        "any_bits": lambda: torch.randint(-(2**31), 2**31, (keys,), dtype=torch.int32).view(torch.float32),
        "subnormal": lambda: torch.randint(-40, 40, (keys,)) * 2.0**-149,
        "non_finite": lambda: torch.tensor([torch.nan, -torch.inf, 1, torch.inf])[torch.randint(4, (keys,))],
    }[kind]()


KINDS = "random crowded ascending descending periodic equal few_values any_bits subnormal non_finite".split()


@everywhere
@pytest.mark.parametrize("kind", KINDS)
def test_exact_on_every_distribution(site, kind):
    ranges = [(0, 20_000), (3, 16_387), (8, 16_392), (7, 8_000), (1001, 3_050), (5, 2_053)]
    check_given(site, hostile_scores(kind, 20_000), ranges, 2048, kind)


@everywhere
@pytest.mark.parametrize(("kind", "topk"), [("random", 2048), ("few_values", 5), ("ascending", 3000)])
def test_rows_that_cross_panels(site, kind, topk):
    panel = 2**17 if topk <= 2048 else 2**18
    keys = panel + 20_000
    ranges = [(1, keys), (panel - 2, panel + 2), (panel - 3, panel + 4000), (panel + 5, keys), (9, 9)]
    check_given(site, hostile_scores(kind, keys), ranges, topk, kind)


@everywhere
@pytest.mark.parametrize("topk", [1, 2049, 4096])
def test_long_rows_among_many_queries(site, topk, few):
    ranges = [(5, 34_000), (20_001, 33_333), *[(0, 0)] * (few(65) - 3), (33_990, 34_000)]
    check_given(site, hostile_scores("random", 34_000), ranges, topk)


@everywhere
def test_ties_between_signed_zeros_go_to_the_lower_id_every_time(site):
    scores = torch.zeros(8192) * torch.randn(8192)
    scores[torch.randperm(8192)[:100]] = 1 + torch.rand(100)
    for _ in range(25 if site.device == "cuda" else 1):
        check_given(site, scores, [(0, 8192)], 2048)


@everywhere
@pytest.mark.parametrize("filler", [-torch.inf, torch.nan])
def test_too_few_finite_scores_still_fill_every_slot_from_the_range(site, filler):
    scores = torch.full((100,), filler)
    scores[[2, 20, 40, 57, 80]] = 1.0
    ids = select_given_scores(site, scores, site.ints([7]), site.ints([58]), 16)
    assert ids.flatten().tolist() == [*range(7, 21), 40, 57]


@everywhere
@pytest.mark.parametrize("queries", [1, 65])
def test_non_finite_operands(site, queries, few):
    queries = few(queries)
    q, k, weights = exact_operands(site, queries, 60, heads=3)
    q, weights = q.abs() + 1, weights.abs() + 1
    k[3, 0], k[50, 0], k[9, 0] = torch.nan, torch.inf, -torch.inf
    check_exact(site, (q, k, weights), site.ints([0] * queries), site.ints([60] * queries), 58)


@everywhere
@pytest.mark.parametrize("queries", [1, 65])
def test_relu_comes_before_the_sum_over_heads(site, queries, few):
    queries = few(queries)
    q = torch.eye(2, 16, device=site.device).expand(queries, 2, 16)
    k = torch.nn.functional.pad(torch.tensor([[1.0, 0.0], [3.0, -4.0]], device=site.device), (0, 14))
    ranges = site.ints([0] * queries), site.ints([2] * queries)
    ids = longspan.select_topk(q, k, torch.ones_like(q[..., 0]), *ranges, 1, backend=site.backend)
    assert (ids == 1).all()


@everywhere
def test_the_key_at_the_end_of_a_range_stays_out(site):
    ids = select_given_scores(site, torch.arange(20.0), site.ints([0, 4]), site.ints([9, 16]), 1)
    assert ids.flatten().tolist() == [8, 15]


@everywhere
@pytest.mark.parametrize(("queries", "keys"), [(0, 4), (4, 0)])
def test_no_tokens_on_one_side(site, queries, keys):
    check_exact(site, exact_operands(site, queries, keys), site.ints([0] * queries), site.ints([9] * queries), 3)


@everywhere
@given(
    ranges=st.lists(st.tuples(st.integers(-9, 320), st.integers(-9, 320)), min_size=1, max_size=6),
    keys=st.integers(1, 300),
    topk=st.integers(1, 100),
)
def test_random_ranges(site, ranges, keys, topk):
    torch.manual_seed(0)
    check_exact(site, exact_operands(site, len(ranges), keys), *site.ints(ranges).unbind(1), topk)


@on("reference")
def test_float64_and_no_gradient(site):
    inputs = [x.requires_grad_() for x in operands(site, 5, 40, dtype=torch.float64)]
    ranges = site.ints([0] * 5), site.ints([40] * 5)
    _, scores = longspan.select_topk(*inputs, *ranges, 40, return_scores=True, backend=site.backend)
    assert not scores.requires_grad
    torch.testing.assert_close(scores[:, 0], dense_scores(*inputs), rtol=1e-12, atol=1e-12)


@on("reference")
def test_causal_ranges(site):
    starts, ends = longspan.causal_ranges(site.ints([2, 4, 4, 7], torch.int64), 8, query_offset=1)
    assert starts.dtype == ends.dtype == torch.int32
    assert starts.tolist() == [0, 2, 2, 4, 4, 4, 0, 0]
    assert ends.tolist() == [0, 3, 4, 5, 6, 7, 0, 0]


@on("reference")
def test_causal_ranges_trace_at_every_length(site):
    torch.compiler.reset()
    traced = torch.compile(longspan.causal_ranges, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((9, "default"), (14, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            actual = traced(site.ints([1, 5, tokens]), tokens)
        assert_identical(actual, longspan.causal_ranges(site.ints([1, 5, tokens]), tokens))


@pytest.mark.gpu
def test_a_captured_graph_of_causal_ranges_follows_its_offsets():
    offsets, graph = torch.tensor([0, 3, 9], device="cuda"), torch.cuda.CUDAGraph()
    longspan.causal_ranges(offsets, 9)
    with torch.cuda.graph(graph):
        captured = longspan.causal_ranges(offsets, 9)
    offsets[1] = 5
    graph.replay()
    assert_identical(captured, longspan.causal_ranges(offsets, 9))


@everywhere
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("queries", [3, 70])
@pytest.mark.parametrize("data", ["heads that cancel", "outlier channels"])
def test_scores_keep_the_documented_bound(site, few, dtype, queries, data):
    q, k, weights = operands(site, few(queries), 200, dim=128)
    if data == "heads that cancel":
        q[:, 1, 1:] = q[:, 0, 1:]
        q[..., 0] /= 16
        weights[:, 0], weights[:, 1] = 1, -1
    else:
        q[..., :2], k[:, :2] = 40 * q[..., :2], 40 * k[:, :2]
    q, k, starts, ends = q.to(dtype), k.to(dtype), site.ints([0] * len(q)), site.ints([200] * len(q))
    ids, scores = longspan.select_topk(q, k, weights, starts, ends, 100, return_scores=True, backend=site.backend)
    exact, bounds = dense_scores(q, k, weights), score_error_bounds(q, k, weights)
    assert_scores_within(ids, scores, exact, bounds)
    assert_best_within_rounding(ids, exact, starts, ends, 0, bounds)
