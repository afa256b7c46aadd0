"""Ragged and mixed batches: the same results under every schedule, and work that follows each row's own range."""

from functools import partial

import pytest
import torch

import longspan
from longspan.ops.select import configs, schedule, triton_select
from tests.select.cases import exact_operands, operands, ragged_ranges, select_given_scores
from tests.select.oracle import dense_scores, stable_topk
from tests.support.compare import assert_identical
from tests.support.memory import temporary_bytes
from tests.support.sites import Site, on

kernels = on("triton", "hopper")


@pytest.fixture
def turns(monkeypatch):
    """The growing list of the turns that were launched, each with the workspace that it left."""
    launched, run = [], triton_select.Launcher.run

    def recorded(launcher, turn):
        run(launcher, turn)
        launched.append((turn, launcher.workspace[: configs.LEDGER_WORDS].view(torch.int32).clone()))

    monkeypatch.setattr(triton_select.Launcher, "run", recorded)
    return launched


def as_captured(site, call):
    """The results of a graph's replay. The interpreter runs what the graph would hold."""
    if site.device == "cpu":
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(triton_select, "_is_capturing", lambda device: True)
            return call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()
    graph.replay()
    return results


def planned_work(ledger):
    """The sizes of a plan's teams, their key tiles in all, and the programs of each tile of rows."""
    _, _, sizes, work, _, programs = ledger.split(configs.LEDGER_ROWS)
    programs = programs[: configs.LEDGER_ROWS // configs.TILE]
    return sizes[sizes > 0].tolist(), int(work[-1]), programs.diff(prepend=programs[:1] * 0).tolist()


@kernels
def test_the_queries_of_a_sequence_share_one_read_of_its_keys(site, turns):
    lengths, queries = [3072, 1024, 9, 20_480, 2048], [3, 1, 2, 6, 4]
    starts, ends = ragged_ranges(site, lengths, queries, stride=21_504)
    inputs = exact_operands(site, len(starts), 5 * 21_504, dtype=torch.float16)
    ids = longspan.select_topk(*inputs, starts, ends, 16, backend=site.backend)
    assert torch.equal(ids, stable_topk(dense_scores(*inputs, scale=1.0), starts, ends, 16))

    ((turn, ledger),) = turns
    sizes, key_tiles, _ = planned_work(ledger)
    assert turn.planned and sizes == [3, 1, 4, 2, 4]
    assert key_tiles * (1024 if site.device == "cpu" else 64) == 3072 + 1024 + 2 * 20_480 + 2048


@kernels
def test_a_mixed_batch_gives_prefill_to_tiles_and_decoding_to_teams(site, turns):
    starts, ends = ragged_ranges(site, [1100, 700, 17_000, 300], [64, 1, 2, 1], stride=17_408)
    inputs = exact_operands(site, len(starts), 4 * 17_408, dtype=torch.float16)
    ids = longspan.select_topk(*inputs, starts, ends, 16, backend=site.backend)
    assert torch.equal(ids, stable_topk(dense_scores(*inputs, scale=1.0), starts, ends, 16))

    ((_, ledger),) = turns
    _, key_tiles, programs = planned_work(ledger)
    assert programs[0] > 0 and not any(programs[1:])
    assert key_tiles == (1 + 17 + 1 if site.device == "cpu" else 11 + 266 + 5)


@pytest.mark.gpu
@pytest.mark.parametrize("site", [Site("triton", "cuda"), Site("hopper", "cuda")], ids=["triton", "hopper"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(("heads", "dim"), [(32, 128), (64, 128), (5, 128), (12, 64), (1, 24), (20, 100)])
def test_teams_and_tiles_give_the_same_bits(site, dtype, heads, dim):
    q, k, weights = operands(site, 70, 3000, heads, dim, dtype)
    starts, ends, k_scale = site.ints([5] * 70), site.ints([2999] * 70), site.randn(3000)
    options = {"k_scale": k_scale, "return_scores": True, "backend": site.backend}
    by_tiles = longspan.select_topk(q, k, weights, starts, ends, 2048, **options)
    by_teams = longspan.select_topk(q[:63], k, weights[:63], starts[:63], ends[:63], 2048, **options)
    assert_identical(by_teams, tuple(x[:63] for x in by_tiles))


@pytest.mark.gpu
@pytest.mark.parametrize("topk", [100, 2048, 4096])
@pytest.mark.parametrize("keys", [8192, 16_384, 140_000])
def test_many_rows_on_either_side_of_the_short_ones_limit(keys, topk):
    site = Site("hopper", "cuda")
    inputs = exact_operands(site, 600, keys, 4, 64, torch.bfloat16)
    starts = torch.randint(130, (600,), device="cuda")
    limits = site.ints([topk, 4096, 8192, 16_384, 140_000]).repeat(120)
    ends = (limits + torch.randint(-70, 140, (600,), device="cuda")).clamp(max=keys)
    scores = dense_scores(*inputs, scale=1.0)
    ids, id_scores = longspan.select_topk(*inputs, starts, ends, topk, scale=1.0, return_scores=True, backend="hopper")
    assert torch.equal(ids, stable_topk(scores, starts, ends, topk))
    assert torch.equal(
        id_scores[:, 0], scores.gather(1, ids[:, 0].clamp(min=0).long()).float().where(ids[:, 0] >= 0, -torch.inf)
    )


@kernels
@pytest.mark.parametrize("kind", ["random", "tied"])
def test_a_captured_call_finishes_rows_that_outgrow_its_turns(site, turns, kind):
    keys = 2**17 + 5000
    scores = torch.randn(keys) if kind == "random" else torch.randint(3, (keys,)).float()
    scores = scores.to(site.device)
    ranges = [(70, 45_000), (71, 45_001), (9, 9), (keys - 3000, keys), (50_000, 130_000), (4, 30)]
    starts, ends = site.ints(ranges).unbind(1)
    options = {"return_scores": True, "workspace_bytes": 2**20}
    select = partial(select_given_scores, site, scores, starts, ends, 100, **options)
    expected = stable_topk(scores.expand(len(starts), -1), starts, ends, 100)
    if site.device == "cuda":
        select()
    ids, id_scores = as_captured(site, select)
    assert turns[-1][0].finishes and turns[-1][0].room < 44_000
    assert torch.equal(ids, expected)
    assert torch.equal(id_scores, scores[ids.long()].masked_fill(ids < 0, -torch.inf))


@kernels
@pytest.mark.parametrize("delay", [0, 3, 10**6])
def test_ids_do_not_depend_on_when_the_survey_arrives(site, turns, monkeypatch, delay):
    has_arrived = schedule.Survey.has_arrived

    def delayed(survey):
        if site.device == "cuda":
            torch.cuda.synchronize()
        return len(turns) >= delay and has_arrived(survey)

    monkeypatch.setattr(schedule.Survey, "has_arrived", delayed)
    keys = 2**17 + 5000
    scores = torch.randn(keys)
    starts, ends = site.ints([(3, 900), (0, keys), *((i * 9000, i * 9000 + 500) for i in range(8))]).unbind(1)
    ids = select_given_scores(site, scores, starts, ends, 100, workspace_bytes=600_000)
    assert torch.equal(ids, stable_topk(scores.expand(len(starts), -1), starts, ends, 100))
    assert len(turns) == 20 or delay < 20


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "hopper"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_one_graph_follows_any_ranges(backend, dtype):
    site, keys = Site(backend, "cuda"), 2**20
    inputs = operands(site, 300, keys, 32, 128, dtype)
    batches = [([13_000] * 75, [4] * 75), ([keys], [300]), ([500_000, 9, *[3000] * 99], [200, 1, *[1] * 99])]
    starts, ends = ragged_ranges(site, *batches[0])
    select = partial(longspan.select_topk, *inputs, starts, ends, 2048, return_scores=True, backend=backend)
    assert temporary_bytes(select, "cuda") <= 256 * 2**20
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = select()
    for batch in batches:
        for bounds, values in zip((starts, ends), ragged_ranges(site, *batch), strict=True):
            bounds.copy_(values)
        graph.replay()
        assert_identical(captured, select())
        assert_identical(captured, select(query_chunk_size=64, workspace_bytes=2**25))
