import re
from functools import partial

import pytest
import torch

import longspan
from tests.invariance.batches import sized
from tests.paged.cases import FP8, index_bytes, with_gaps
from tests.paged.checks import check_select
from tests.support.memory import temporary_bytes
from tests.support.sites import on, strided

every_backend = on("reference", "triton", "hopper")


@every_backend
@pytest.mark.parametrize("form", ["copies", "codes and scales", "bytes"])
def test_one_query_each(site, form):
    check_select(site, [300, 0, 5, 64], None, form)


@every_backend
@pytest.mark.parametrize(("form", "size", "prefill"), [("copies", 16, 3), ("bytes", 64, 55)])
def test_prefill_beside_decoding_and_rows_outside_the_offsets(site, form, size, prefill):
    """More than 64 queries in all go to the kernel that scores tiles."""
    check_select(site, [90, 33, 5, 2, 40], [sized(site, prefill, 60), 1, 0, 4, 3], form, size=size, outside=1)


@every_backend
@pytest.mark.parametrize("arrange", [strided, with_gaps])
def test_any_layout_of_bytes(site, arrange):
    check_select(site, [50, 17], [2, 1], "bytes", arrange=arrange)


@on("hopper")
@pytest.mark.parametrize(("form", "size"), [("copies", 128), ("codes and scales", 256), ("bytes", 64)])
@pytest.mark.parametrize("arrange", [torch.clone, with_gaps])
def test_pages_that_hold_whole_tiles(site, form, size, arrange):
    check_select(site, [3000, 0, 5, 64, 1100], [1, 0, 2, 4, 3], form, 100, size, arrange, heads=32)


@on("hopper")
@pytest.mark.parametrize(("form", "heads"), [("bytes", 64), ("bytes", 32), ("copies", 5), ("codes and scales", 128)])
@pytest.mark.parametrize(
    ("lengths", "options"),
    [([3000, 0, 5, 64, 20_001], {}), ([140_001, 101, 9], {"workspace_bytes": 2**21}), ([150, 300] * 128, {})],
    ids=["ragged", "in turns", "many"],
)
def test_one_query_each_in_pages_that_hold_whole_tiles(site, form, heads, lengths, options):
    check_select(site, lengths, None, form, 100, 64, heads=heads, **options)


@on("hopper")
def test_more_sequences_than_queries_of_which_some_share_keys(site):
    check_select(site, [3000, 9, 700, 64, 1100, 1, 2], [3, 0, 0, 0, 2, 0, 0], "bytes", 100, 128, outside=1, heads=32)


@every_backend
def test_long_sequences_are_planned_and_narrowed(site):
    check_select(site, [sized(site, 17_000, 40_000), 900], [2, sized(site, 6, 2)], "bytes", topk=100, size=64)


@every_backend
@pytest.mark.parametrize(("sequences", "entries", "arrange"), [(2, 3, strided), (300, 100, torch.clone)])
def test_a_small_cap_names_the_least_that_works_and_is_kept(site, sequences, entries, arrange):
    """It covers the copy of bytes with odd strides, and the work on a large table that comes from the CPU."""
    cache = arrange(index_bytes(site.randn(9, 16, 128).to(FP8), site.randn(9, 16)))
    table, lengths = torch.randint(9, (sequences, entries)), torch.full((sequences,), 40)
    select = partial(
        longspan.paged.select_topk, site.randn(2, 1, 128).to(FP8), cache, site.randn(2, 1), table, lengths, 8,
        cu_seqlens_q=site.ints([0] * sequences + [2]), backend=site.backend,
    )  # fmt: skip
    if site == ("triton", "cpu") and sequences > 2:
        pytest.skip("the interpreter's time goes by sequences")
    with pytest.raises(ValueError, match="workspace_bytes must be at least") as error:
        select(workspace_bytes=1)
    least = int(re.search(r"at least (\d+)", str(error.value))[1])
    with pytest.raises(ValueError, match=f"at least {least}"):
        select(workspace_bytes=least - 1)
    assert torch.equal(select(workspace_bytes=least), select())
    assert temporary_bytes(partial(select, workspace_bytes=least), site.device) <= least
