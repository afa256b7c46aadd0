"""`python -m tests.compile.launching` prints each call that a short cut would launch differently on an H100.

The short cuts are `launch`'s own look-up of variants, and tapes. Both are compared with Triton's way, by what a
stand-in launcher receives. Nothing is compiled.
"""

import itertools
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

from longspan.core import replay
from longspan.core.operator import Operator
from longspan.device import launch, ptxas
from tests.compile.offline import stand_in_driver
from tests.support.operators import EXAMPLES, INDICES, PLAN, Call
from tests.support.sites import Site, strided

received, inputs_now, buffers, kept_alive = [], [], {}, []


def place_of(pointer):
    """An input and the offset into it, or else a number for each address. A tape lays its buffers out differently."""
    address = pointer if isinstance(pointer, int) else pointer.data_ptr()
    for number, tensor in enumerate(inputs_now):
        storage = tensor.untyped_storage()
        if 0 <= address - storage.data_ptr() < storage.nbytes():
            return number, address - storage.data_ptr()
    return buffers.setdefault(address, len(buffers))


def plain(value, kind):
    if isinstance(kind, tuple):
        return [*map(plain, value, kind)]
    if kind.startswith("tensordesc"):
        return place_of(value.base), list(value.shape), list(value.strides), value.block_shape
    return place_of(value) if kind.startswith("*") else value


def compile_nothing(source, target, options, **_):
    def run(x, y, z, stream, function, packed_metadata, metadata, enter, leave, *values):
        with torch._C.DisableTorchFunction():
            received.append((function, x, y, z, plain(values, tuple(source.signature.values()))))

    variant = object()  # Triton compiles each only once
    return SimpleNamespace(run=run, function=variant, packed_metadata=None, launch_metadata=lambda *_: None)


class KeepingAlive(TorchDispatchMode):
    """So that no address serves two buffers."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        kept_alive.append(result.untyped_storage() if torch.is_tensor(result) else result)
        return result


def launches_of(call, inputs, gradients):
    for each in (received, buffers, kept_alive):
        each.clear()
    inputs_now[:] = inputs.values()
    with KeepingAlive():
        if gradients:
            leaves = call.leaves(inputs)
            results = call.run(**inputs | leaves)
            torch.autograd.grad(results, list(leaves.values()), [torch.empty_like(x) for x in results])
        else:
            call.run(**inputs)
    return received.copy()


def unaligned(x):
    return x.new_zeros(x.numel() + 1)[1:].view(x.shape).copy_(x)


def variations(call):
    """Calls that are one step from the first, in each thing that selects a variant."""
    for tokens in (40, 1, 16, 17, 300):
        yield call.inputs(tokens)
    yield call.inputs(40, torch.bfloat16)
    usual = call.inputs(40)
    yield {name: x.long() if name in INDICES else x for name, x in usual.items()}
    yield {name: x for name, x in usual.items() if name != "sink"}
    for name, change in itertools.product(usual.keys() - PLAN, (unaligned, strided)):
        yield usual | {name: change(usual[name])}
    inputs = call.inputs(1)
    name, one = next(iter(inputs.items()))
    yield inputs | {name: one.as_strided(one.shape, (2**31, *one.stride()[1:]))}


def differences(call):
    cases = [*itertools.product(variations(call), (False, True)[: 1 + bool(call.example.trained)])]
    with mock.patch.object(launch, "KNOWN_RELEASES", ()), mock.patch.object(replay, "RECORD_AFTER", 2**30):
        launch._variants.clear()
        expected = [launches_of(call, *case) for case in cases]
    assert all(expected)
    replay.forget()
    for way in ("looked up", "recorded", "replayed", "replayed again"):
        for number, (inputs, gradients) in enumerate(cases):
            if launches_of(call, inputs, gradients) != expected[number]:
                yield f"case {number}, {way}"
    for number, case in enumerate(cases):
        with mock.patch.object(Operator, "__call__", side_effect=AssertionError(f"case {number} has no tape")):
            launches_of(call, *case)
    first, _ = cases[0]
    with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError("it took Triton's way")):
        if launches_of(call, {name: x.clone() for name, x in first.items()}, False) != expected[0]:
            yield "other tensors"


if __name__ == "__main__":
    torch.set_num_threads(1)  # pytest-xdist already fills the cores
    stand_in_driver("sm_90")
    triton.compiler.compile = ptxas._compile = compile_nothing
    replay.on_host, replay.RECORD_AFTER = lambda tensor: False, 1
    for example in EXAMPLES:
        for backend in ("triton", "hopper")[: 1 + example.hopper]:
            for difference in differences(Call(example, Site(backend, "cpu"))):
                print(example.name, backend, difference)
