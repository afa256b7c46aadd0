"""A batch-invariant call compiles to a variant for each layout of its operands. All must do the same arithmetic.

Only a GPU can compare their bits. This compares their sm_90 code: which float instructions it has, and in which layout
it holds the values that it sums.
"""

import re

import pytest
import torch

import longspan
from tests.compile.offline import pretend, python_output
from tests.compile.variants import batch_of, empty
from tests.support.sites import strided

FLOAT_INSTRUCTION = r"\b(?:wgmma\.mma_async|mma\.sync|add|sub|mul|fma|mad|div|rcp|ex2|lg2|cvt)\.[\w.]*f32[\w.]*"


def arithmetic(kernel):
    text = kernel.asm["ttgir"]
    layouts = dict(re.findall(r"^(#\w+) = (.*)", text, re.M))
    summed = {layouts[name] for name in re.findall(r"\}\) : \(tensor<\d+x\d+xf32, (#\w+)>\) ->", text)}
    assert summed
    return sorted(summed), sorted(re.findall(FLOAT_INSTRUCTION, kernel.asm["ptx"]))


def attention_variants(dtype, dim):
    q, k, options = empty(2, 8, dim, dtype=dtype), empty(4, 16, 1, dim, dtype=dtype), {"batch_invariant": True}
    longspan.attention(q, k[0], k[0], **options, cu_seqlens_q=torch.tensor([0, 2]), backend="triton")
    longspan.attention(strided(q), strided(k[:1]), strided(k[:1]), **options, backend="triton")
    longspan.paged.attention(q, k, k, *batch_of(2), **options, backend="triton")


def sparse_mla_variants(dtype, dim):
    q, pages, slots = empty(2, 64, dim, dtype=dtype), empty(4, 16, dim, dtype=dtype), torch.zeros(2, 1, 64).int()
    for cache in (pages, pages[::2]):
        longspan.paged.sparse_mla(q, cache, slots, scale=0.1, value_dim=512, batch_invariant=True, backend="triton")


@pytest.mark.slow
def test_every_layout_has_the_same_arithmetic():
    assert python_output("-m", "tests.compile.test_invariance").split() == ["3", "1", "2", "1"]


if __name__ == "__main__":
    compiled = pretend("sm_90")
    for calls, dim, name in (
        (attention_variants, 64, "_invariant_kernel"),
        (sparse_mla_variants, 576, "_forward_kernel"),
    ):
        calls(torch.bfloat16, dim)
        variants = [arithmetic(kernel) for kernel in compiled if kernel.name == name]
        print(len(variants), len({str(each) for each in variants}))
