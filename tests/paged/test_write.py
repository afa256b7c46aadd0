import pytest
import torch

import longspan
from longspan.core import kernels
from longspan.device import obstacles
from tests.paged.cases import index_bytes, latent_bytes, with_gaps
from tests.support.compare import assert_identical
from tests.support.sites import everywhere, strided

every_layout = pytest.mark.parametrize("arrange", [torch.clone, with_gaps, strided])
SLOTS, INSIDE = [47, -1, 0, 48, 17, 2**32 + 3, 16, -(2**40)], [0, 2, 4, 6]


def written(site, cache, rows):
    """What 3 pages of 16 hold after `rows` have gone to SLOTS."""
    result = cache.flatten(0, 1).double()
    result[[SLOTS[i] for i in INSIDE]] = rows.double()[INSIDE]
    return result.to(cache.dtype).view(cache.shape)


@everywhere
@every_layout
@pytest.mark.parametrize(("write", "dim"), [(longspan.paged.write_index_keys, 72), (longspan.paged.write_latents, 576)])
def test_copies(site, write, dim, arrange):
    cache, rows = arrange(site.randn(3, 16, dim, dtype=torch.float16)), site.randn(8, dim, dtype=torch.float16)
    expected = written(site, cache, rows)
    assert write(cache, arrange(rows), arrange(site.ints(SLOTS, torch.int64)), backend=site.backend) is None
    assert_identical(cache, expected)


@everywhere
@every_layout
@pytest.mark.parametrize("rotate", [False, True])
def test_quantised_index_keys(site, rotate, arrange):
    old, k = (site.randn(3, 16, 128).to(torch.float8_e4m3fn), site.randn(3, 16)), site.randn(8, 128)
    cache, new = arrange(index_bytes(*old)), longspan.quantize_fp8(k, rotate=rotate, backend=site.backend)
    longspan.paged.write_index_keys(cache, k, torch.tensor(SLOTS), rotate=rotate, backend=site.backend)
    assert_identical(cache, index_bytes(*(written(site, *pair) for pair in zip(old, new, strict=True))))


@everywhere
@every_layout
def test_quantised_latents(site, arrange):
    old = site.randn(3, 16, 512).to(torch.float8_e4m3fn), site.randn(3, 16, 4), site.randn(3, 16, 64).bfloat16()
    kv = site.randn(8, 576) * site.randn(8, 9).mul(3).exp().repeat_interleave(64, 1)
    cache, slots = arrange(latent_bytes(*old)), site.ints(SLOTS, torch.int64)
    longspan.paged.write_latents(cache, kv, slots, backend=site.backend)
    codes, scales = longspan.quantize_fp8(kv[:, :512].view(8, 4, 128), rotate=False, backend=site.backend)
    new = codes.flatten(1), scales, kv[:, 512:].bfloat16()
    assert_identical(cache, latent_bytes(*(written(site, *pair) for pair in zip(old, new, strict=True))))


def test_a_quantising_write_that_falls_back_warns_once(monkeypatch):
    monkeypatch.setattr(kernels, "wants_reference", lambda backend, device: backend == "reference")  # as on a GPU
    monkeypatch.setattr(obstacles, "_kernel_obstacle", lambda *_: "it has no fp8")
    cache = torch.zeros(1, 16, 656, dtype=torch.uint8)
    kernels._warn_once.cache_clear()
    with pytest.warns(UserWarning, match="it has no fp8") as caught:
        longspan.paged.write_latents(cache, torch.ones(1, 576), torch.tensor([3]))
    assert len(caught) == 1 and cache[0, 3].any()


@everywhere
def test_a_backward_that_saved_the_old_values_is_refused(site):
    cache, weight = site.randn(1, 16, 8), site.randn(8).requires_grad_()
    loss = (cache * weight).sum()
    longspan.paged.write_latents(cache, site.randn(1, 8), site.ints([3]), backend=site.backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
