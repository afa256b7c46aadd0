"""Offsets, ranges and ids: their dtypes, their devices and their wrong values."""

import pytest
import torch

from tests.support.compare import assert_identical
from tests.support.kernels import deadline
from tests.support.operators import INDICES, OFFSETS, RANGES, TABLES, Call, assert_alike, every_call, on_gpu, takes
from tests.support.sites import Site


@every_call(where=takes(*INDICES))
def test_int64_gives_what_int32_does(call):
    inputs = {name: x.long() if name in INDICES else x for name, x in call.inputs().items()}
    assert_alike(call.everything(inputs), call.expected())


@every_call(where=lambda call: on_gpu(call) and (takes(*OFFSETS, *RANGES)(call) or call.example.writes))
def test_offsets_and_ranges_may_stay_on_the_cpu(call):
    inputs = call.inputs()
    moved = call.on_the_cpu(inputs)
    call.assert_repeats(call.everything(inputs | moved), call.expected())
    for name in moved.keys() & TABLES:
        call.assert_repeats(call.everything(inputs | {name: moved[name]}), call.expected())


def wrong_offsets(inputs):
    """(name, wrong values, what is wrong with them, the values that clamping makes of them)"""
    for name in inputs.keys() & OFFSETS:
        size = len(inputs["q"]) if name == "cu_seqlens_q" else inputs["k"].shape[1]
        for fault, place, value, clamped in (("negative", 0, -(2**40), 0), ("past the end", -1, 2**40, size)):
            wrong, tame = inputs[name].long(), inputs[name].clone()
            wrong[..., place], tame[..., place] = value, clamped
            yield name, wrong, fault, tame
        wrong, tame = inputs[name].clone(), inputs[name].clone()
        wrong[..., -1], tame[..., -1] = wrong[..., -2] - 1, wrong[..., -2]
        yield name, wrong, "decreasing", tame


@every_call(where=takes(*OFFSETS))
def test_wrong_offsets_raise_on_the_cpu_and_are_clamped_on_a_gpu(call):
    inputs = call.inputs()
    for name, wrong, fault, tame in wrong_offsets(inputs):
        with pytest.raises(ValueError, match=f"^{name} must rise within .* is {fault}"):
            call.run(**inputs | {name: wrong.cpu()})
        if on_gpu(call):
            assert_identical(call.run(**inputs | {name: wrong}), call.run(**inputs | {name: tame}))


def is_clamped(call):
    return takes(*RANGES, "indices", "slots", *OFFSETS if on_gpu(call) else ())(call)


@every_call("triton", "hopper", where=is_clamped)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_garbage_neither_hangs_nor_differs_from_the_reference(call, dtype):
    inputs = call.inputs()
    inputs |= call.wild(inputs, dtype)
    with deadline(300):
        actual = call.everything(inputs)
    reference = Call(call.example, Site("reference", call.site.device))
    expected = {f"result {i}": x for i, x in enumerate(reference.run(**inputs))}
    assert_alike({name: actual.pop(name) for name in expected}, expected)
    assert all(gradient.isfinite().all() for gradient in actual.values())
