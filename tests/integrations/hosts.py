"""What the adapters' tests share. An adapter names no backend, so the device decides what runs."""

import re
from pathlib import Path

import pytest
import torch

from tests.support.compare import assert_accurate, assert_matches_oracle, delta_terms
from tests.support.sites import Site

CPU = Site("reference", "cpu")
_KERNELS_ONLY = [pytest.mark.gpu, pytest.mark.filterwarnings("error:longspan.* falls back")]
on_each_device = pytest.mark.parametrize(
    "site", [pytest.param(CPU, id="cpu"), pytest.param(Site("triton", "cuda"), id="cuda", marks=_KERNELS_ONLY)]
)


def sized(site, small, real):
    """The CPU takes small sizes, and a GPU the host's real ones."""
    return small if site.device == "cpu" else real


def dtype_of(site):
    return sized(site, torch.float32, torch.bfloat16)


def documented(words, fence="py"):
    """The manual's one sample that holds `words`."""
    page = (Path(__file__).parents[2] / "docs/adapters.md").read_text()
    (sample,) = [block for block in re.findall(rf"```{fence}\n(.*?)```", page, re.S) if words in block]
    return sample


def run_documented(words, **names):
    """Run a sample of the manual that needs a host."""
    exec(documented(words), names)
    return names


def check_sparse_attention(site, function, oracle, q, kv, scale, value_dim):
    """`function(q, kv)` and `oracle(q, kv, value_dim)` give tuples that start with the output."""
    upstream = [site.randn(*x.shape, dtype=q.dtype) for x in oracle(q, kv, value_dim)]
    terms = {}
    if q.element_size() == 2:
        mean_key = oracle(q.double(), kv.double(), q.shape[-1])[0]
        terms["gradient of q"] = delta_terms(mean_key[..., :value_dim], upstream[0], mean_key, scale)
    assert_matches_oracle(function, lambda q, kv: oracle(q, kv, value_dim), {"q": q, "kv": kv}, upstream, terms)


def assert_equally_good(ids, host_ids, scores):
    """Both choose keys of the same `scores [..., keys]`, so they differ only in order and at ties."""
    assert ids.shape == host_ids.shape

    def chosen(ids):
        return scores.gather(-1, ids.long().clamp(min=0)).where(ids >= 0, -torch.inf).sort().values

    rounding = 2e-5 * scores.nan_to_num(neginf=0).abs().max().item()
    torch.testing.assert_close(chosen(ids), chosen(host_ids), rtol=0, atol=rounding)


def assert_all_accurate(actual, exact, plain, precision, terms=None):
    assert actual.keys() == exact.keys()
    for name in actual:
        assert_accurate(actual[name], exact[name], plain[name], name, precision, (terms or {}).get(name))
