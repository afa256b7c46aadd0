"""Range plans against a dense mask, and range attention against the dense oracle."""

import pickle
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import longspan
from longspan.ops.attention.plan import pieces_of
from tests.attention.cases import check_against, operands
from tests.attention.oracle import masked_attention, range_mask
from tests.attention.test_chunks import ScoreProducts
from tests.compile.offline import python_output
from tests.support.sites import Site, everywhere, on, strided

CPU = Site("reference", "cpu")
# (first query, end, first key, end): overlapping, repeated, touching and empty. Some rows and keys go unused.
PAIRS = [
    (150, 190, 3, 40),
    (2, 141, 10, 150),
    (2, 141, 100, 171),
    (133, 160, 200, 257),
    (133, 160, 200, 257),
    (150, 190, 40, 41),
    (7, 7, 0, 261),
    (0, 200, 9, 9),
    (195, 196, 258, 259),
]


def ranges_of(pairs, device="cpu"):
    return torch.as_tensor(pairs, dtype=torch.int64, device=device).view(-1, 2, 2).unbind(1)


def check(site, inputs, pairs, **options):
    layout = (*ranges_of(pairs, site.device), len(inputs["q"]), len(inputs["k"]))
    plan = longspan.plan_ranges(*layout)
    function = partial(longspan.range_attention, plan=plan, return_lse=True, backend=site.backend, **options)
    oracle = partial(masked_attention, mask=range_mask(*layout), **options)
    return check_against(site, function, oracle, inputs, options.get("scale"))


@on("reference")
def test_a_plan_made_in_inference_mode_trains(site):
    inputs = operands(site, 4, 4)
    with torch.inference_mode():
        plan = longspan.plan_ranges(*ranges_of([(0, 4, 1, 3)]), 4, 4).to(site.device)
    longspan.range_attention(inputs["q"], inputs["k"], inputs["v"].requires_grad_(), plan).sum().backward()
    assert inputs["v"].grad.flatten(1).any(1).tolist() == [False, True, True, False]


def assert_describes(schedule, mask, once=True):
    visits, seen = torch.zeros(len(mask)), torch.zeros(mask.shape)
    entries = schedule.entries.tolist()
    for first, count, begin, whole_end, end in schedule.tasks.tolist():
        assert 0 < count <= 128 and first + count <= len(mask) and 0 <= begin <= whole_end <= end <= len(entries)
        visits[first : first + count] += 1
        for place in range(begin, end):
            column, width = entries[place]
            assert width == 128 if place < whole_end else 0 < width < 128
            assert 0 <= column <= mask.shape[1] - width
            seen[first : first + count, column : column + width] += 1
    assert (visits == 1 if once else visits > 0).all() and torch.equal(seen, mask.float())


def assert_planned(pairs, queries, keys):
    layout = (*ranges_of(pairs), queries, keys)
    plan, mask = longspan.plan_ranges(*layout), range_mask(*layout)
    assert_describes(plan.by_query, mask)
    assert_describes(plan.by_key, mask.T)
    return plan


def spans(length):
    point = st.integers(0, length) | st.sampled_from(range(0, length + 1, 64))
    return st.tuples(point, point).map(sorted)


@settings(max_examples=100)
@given(st.lists(st.tuples(spans(400), spans(650)), max_size=20))
def test_both_schedules_hold_each_pair_once(pairs):
    assert_planned(pairs, 400, 650)


def test_causal_rows_and_nested_ranges():
    assert_planned([(i, i + 1, 0, i + 1) for i in range(600)], 600, 600)
    assert_planned([(i, 600 - i, 300 - i, 301 + i) for i in range(300)], 600, 600)


def test_a_causal_range_per_row_makes_a_plan_of_linear_size():
    row = torch.arange(50_000)
    plan = longspan.plan_ranges(torch.stack([row, row + 1], 1), torch.stack([row * 0, row + 1], 1), 50_000, 50_000)
    assert len(plan.by_query.entries) <= 50_000 and len(plan.by_key.entries) <= 50_000


def test_equal_neighbours_join_and_long_tasks_go_first():
    pairs = [(i, i + 8, 0, 100) for i in range(0, 512, 8)] + [(512, 520, 0, 2000)]
    tasks = assert_planned(pairs, 520, 2000).by_query.tasks
    assert tasks[:, :2].tolist() == [[512, 8], [0, 128], [128, 128], [256, 128], [384, 128]]


def with_a_tail(tokens=4400, tail=150):
    """Blocks see themselves, and all but the first see the tail. No query sees the keys just before it."""
    own = [(first, first + 100, first, first + 100) for first in range(0, tokens - tail - 200, 100)]
    return [*own, (100, tokens, tokens - tail, tokens)]


def test_keys_that_all_queries_see_are_also_listed_in_pieces():
    by_key = assert_planned(pairs := with_a_tail(), 4400, 4400).by_key
    assert (by_key.pieces[:, 4] - by_key.pieces[:, 2]).max() == 8
    assert_describes(by_key._replace(tasks=by_key.pieces), range_mask(*ranges_of(pairs), 4400, 4400).T, once=False)
    assert pieces_of(assert_planned(pairs[:-1], 4400, 4400).by_key) is None


def test_a_plan_with_pieces_is_still_two_pairs_that_move_pickle_and_compile():
    plan, inputs = longspan.plan_ranges(*ranges_of(with_a_tail()), 4400, 4400), operands(CPU, 4400, 4400, 1, 1, 8)
    assert len(plan) == 4 and len(plan.by_query) == len(plan.by_key) == 2
    assert pieces_of(plan.to("meta").by_key).is_meta
    assert torch.equal(pieces_of(pickle.loads(pickle.dumps(plan)).by_key), pieces_of(plan.by_key))
    compiled = torch.compile(longspan.range_attention, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(**inputs, plan=plan), longspan.range_attention(**inputs, plan=plan))


def test_a_key_lists_its_queries_downwards_since_the_hopper_backward_begins_with_the_last():
    pairs = [(0, 256, 0, 128), (512, 800, 0, 128), (0, 128, 256, 512)]
    by_query, by_key = assert_planned(pairs, 800, 512)[:2]
    for (tasks, entries), expected in ((by_query, [0, 256, 384]), (by_key, [640, 512, 128, 0, 768])):
        (*_, begin, _, end), *_ = tasks[tasks[:, 0] == 0].tolist()
        assert entries[begin:end, 0].tolist() == expected


LAUNCHES = """
import torch, longspan
from longspan.core import replay
from longspan.ops.attention import hopper_backward
from tests.attention.test_ranges import ranges_of, with_a_tail
from tests.compile.offline import pretend

pretend("sm_90")
replay.on_host = lambda tensor: False

def show(kernel, programs, device, *args, **options):
    if kernel is hopper_backward._backward_kernel:
        print(args[2], args[6], args[7], args[0].grad_k.dtype)  # slots, a team's heads, teams abreast

hopper_backward.launch = show
plan = longspan.plan_ranges(*ranges_of(with_a_tail()), 4400, 4400)
print(len(plan.by_key.tasks), len(plan.by_key.pieces))
for heads, key_heads, calls in ((2, 2, replay.RECORD_AFTER + 3), (64, 64, 1), (64, 16, 1), (512, 128, 1)):
    q, k = (torch.empty(4400, count, 128, dtype=torch.bfloat16, requires_grad=True) for count in (heads, key_heads))
    for _ in range(calls):
        out = longspan.range_attention(q, k, k, plan, backend="hopper")
    out.backward(out.detach())
"""


@pytest.mark.slow
def test_pieces_are_taken_only_beside_little_other_work_and_also_from_a_replay():
    counts, *launches = python_output("-c", LAUNCHES).splitlines()
    tasks, pieces = counts.split()
    assert launches[:2] == [f"{pieces} 1 2 torch.float32", f"{tasks} 1 64 torch.bfloat16"]
    assert launches[2:] == [f"{tasks} 1 64 torch.float32"] * 2  # more heads put no more of them abreast


@on("hopper")
@pytest.mark.parametrize(
    ("heads", "key_heads", "dim", "dtype"),
    [(2, 2, 128, torch.bfloat16), (4, 1, 64, torch.float16), (1, 1, 256, torch.bfloat16)],
    ids=str,
)
def test_the_backward_sums_those_pieces(site, heads, key_heads, dim, dtype, monkeypatch):
    from longspan.ops.attention import hopper_backward

    taken, takes = [], hopper_backward._takes_pieces
    monkeypatch.setattr(hopper_backward, "_takes_pieces", lambda *x: taken.append(takes(*x)) or taken[-1])
    check(site, operands(site, 4400, 4400, heads, key_heads, dim=dim, value_dim=dim, dtype=dtype), with_a_tail())
    assert taken and all(taken)


@everywhere
@pytest.mark.parametrize(
    ("dtype", "sinks", "options"),
    [(torch.float32, None, {}), (torch.float16, 2, {"softcap": 2.0, "scale": 0.4})],
    ids=["plain", "sinks-softcap"],
)
def test_overlapping_unaligned_and_empty_ranges(site, dtype, sinks, options):
    check(
        site, operands(site, 200, 261, 4 if sinks else 1, 2 if sinks else 1, sinks=sinks, dtype=dtype), PAIRS, **options
    )


@everywhere
@pytest.mark.parametrize(("queries", "keys"), [(0, 0), (0, 5), (5, 0), (5, 5)])
def test_no_ranges(site, queries, keys):
    check(site, operands(site, queries, keys, sinks=None), [])


@on("reference")
def test_chunks_score_only_the_listed_keys_whatever_the_strides(site):
    inputs = {name: strided(x) for name, x in operands(site, 300, 90, heads=2, dim=24, value_dim=8).items()}
    plan = longspan.plan_ranges(*ranges_of([(0, 290, 5, 25), (0, 290, 60, 70)]), 300, 90).to(site.device)
    with ScoreProducts(24) as products:
        longspan.range_attention(**inputs, plan=plan, query_chunk_size=200, backend="reference")
    assert products.shapes == [(200, 30), (90, 30)]


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "dim"), [("hopper", 128), ("hopper", 64), ("triton", 128)])
def test_thousands_of_tokens_in_unaligned_ranges(backend, dim):
    site = Site(backend, "cuda")
    pairs = [
        (first, first + 112 + first % 17, max(first + shift, 0), max(first + shift + 301, 0))
        for first in range(3, 2200, 123)
        for shift in (-700, -90, 333)
    ]
    pairs += [(3, 2300, 2900, 2950), (2400, 2997, 1, 2950), (2397, 2398, 7, 135)]
    check(site, operands(site, 3000, 2961, 6, 2, dim, dtype=torch.bfloat16), pairs)
