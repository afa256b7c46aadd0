import pytest
import torch

import longspan
from tests.paged.cases import index_bytes, layout_of, offsets_of, with_gaps
from tests.select.oracle import dense_scores, stable_topk
from tests.support.compare import assert_identical
from tests.support.sites import on, strided

FP8 = torch.float8_e4m3fn
every_backend = on("reference", "triton", "hopper")


def check(site, lengths, queries, form, topk=8, size=16, arrange=lambda x: x, outside=0, **options):
    """Small integers and powers of two have exact scores, so that the slots must equal the oracle's."""
    layout, counts = layout_of(site, lengths, size), queries or [1] * len(lengths)
    tokens, dtype = sum(counts) + 2 * outside, torch.float16 if form == "copies" else FP8
    q, k = site.randn(tokens, 3, 128).round().to(dtype), site.randn(sum(lengths), 128).round().to(dtype)
    weights, k_scale = site.randn(tokens, 3).mul(4).round(), None
    cache = layout.fill(k)
    if form != "copies":
        k_scale = site.randn(len(k)).round().exp2()
        cache = index_bytes(cache, layout.fill(k_scale)) if form == "bytes" else cache
        options["k_scale"] = None if form == "bytes" else layout.fill(k_scale)
    slots, scores = longspan.paged.select_topk(
        q, arrange(cache), weights, layout.table, layout.lengths, topk,
        cu_seqlens_q=offsets_of(site, counts) + outside if queries else None,
        scale=0.5, return_scores=True, backend=site.backend, **options,
    )  # fmt: skip

    ranges = [
        (start, start + length - later)
        for start, length, count in zip(offsets_of(site, lengths).tolist(), lengths, counts, strict=False)
        for later in reversed(range(count))
    ]
    exact = dense_scores(q, k, weights, 0.5, k_scale)
    ids = stable_topk(exact, *site.ints([(0, 0)] * outside + ranges + [(0, 0)] * outside).T, topk)
    assert_identical(slots, layout.slots_of(ids))
    assert_identical(scores, exact[:, None].gather(2, ids.long().clamp(min=0)).float().masked_fill(ids < 0, -torch.inf))


@every_backend
@pytest.mark.parametrize("form", ["copies", "codes and scales", "bytes"])
def test_one_query_each(site, form):
    check(site, [300, 0, 5, 64], None, form)


@every_backend
@pytest.mark.parametrize(("form", "size"), [("copies", 16), ("bytes", 64)])
def test_prefill_beside_decoding_and_rows_outside_the_offsets(site, form, size):
    check(site, [90, 33, 5, 2, 40], [60, 1, 0, 4, 3], form, size=size, outside=1)


@every_backend
@pytest.mark.parametrize("arrange", [strided, with_gaps])
def test_any_layout_of_bytes(site, arrange):
    check(site, [50, 17], [2, 1], "bytes", arrange=arrange)


@every_backend
def test_long_sequences_are_planned_and_narrowed(site):
    check(site, [40_000, 900], [2, 2], "bytes", topk=100, size=64)
