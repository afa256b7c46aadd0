"""Without a GPU: wild tables, lengths, slots and ids stay in bounds, and give the reference's results."""

import pytest
import torch
import triton
import triton.language as tl

from longspan.device.launch import launch
from tests.sanitizer.calls import BY_NAME
from tests.support.as_a_gpu import addresses_checked, off_the_host
from tests.support.operators import IN_FULL, Call, assert_alike
from tests.support.sites import Site, in_the_interpreter

pytestmark = in_the_interpreter

# example: a kernel that it must launch
CASES = {
    "paged_attention": "ops.pages.triton_resolve._resolve_kernel",
    "invariant_paged_attention": "ops.attention.triton_invariant._invariant_kernel",
    "paged_select_topk_fp8": "ops.select.triton_slots._slots_kernel",
    "gapped_latents": "ops.sparse_mla.triton_forward._forward_kernel",
    "paged_sparse_mla_fp8": "ops.sparse_mla.triton_forward._forward_kernel",
    "write_latents": "ops.pages.triton_write._write_kernel",
    "write_latents_fp8": "ops.pages.triton_write._write_kernel",
    "write_index_keys_fp8": "ops.pages.triton_write._write_kernel",
    "invariant_sparse_attention": "device.compact._compact_kernel",
}


def wild_inputs(call, dtype, seed):
    """A whole batch of garbage often has nothing to read, so at first the offsets are tame, and a length is huge."""
    inputs = call.inputs(seed=seed)
    wild = call.wild(inputs, dtype)
    if "key_lengths" in wild and seed < 2:
        wild["cu_seqlens_q"] = inputs["cu_seqlens_q"]
        wild["key_lengths"][seed] = torch.iinfo(dtype).max
    return inputs | wild


@pytest.mark.parametrize("name", CASES)
def test_garbage_stays_in_bounds_and_matches_the_reference(name):
    call, reference = (Call(BY_NAME[name], Site(backend, "cpu")) for backend in ("triton", "reference"))
    for seed in range(30 if IN_FULL else 3 if "key_lengths" in call.inputs() else 2):
        inputs = wild_inputs(call, (torch.int32, torch.int64)[seed % 2], seed)
        with off_the_host(), addresses_checked() as launched:
            actual = call.run(**inputs)
        assert CASES[name] in launched
        if "cu_seqlens_q" in inputs:  # the reference would see that these are on the CPU, and raise
            inputs["cu_seqlens_q"] = inputs["cu_seqlens_q"].clamp(0, len(inputs["q"])).cummax(0).values
        with off_the_host():
            assert_alike(dict(enumerate(actual)), dict(enumerate(reference.run(**inputs))))


@triton.jit
def _copy_four(source, target):
    tl.store(target + tl.arange(0, 4), tl.load(source + tl.arange(0, 4)))


@pytest.mark.parametrize("sizes", [(3, 4), (4, 3)])
def test_one_element_too_many_is_seen(sizes):
    with addresses_checked(), pytest.raises(triton.TritonError, match="out of bounds"):
        launch(_copy_four, 1, torch.device("cpu"), *map(torch.zeros, sizes))
