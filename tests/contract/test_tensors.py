"""Any strides, storage offset and length, and no input written."""

import torch

from tests.support.compare import assert_identical
from tests.support.memory import large_allocation
from tests.support.operators import assert_alike, behind, compiled, every_call, every_kernel_call, on_gpu, wavy
from tests.support.sites import strided

SLOT = 2**22  # bytes; see Room
# These take the interpreter long, and other examples launch all their kernels.
REPEATS = ("invariant_attention", "invariant_select_topk", "invariant_sparse_mla")
with_brief_examples = every_call(
    brief_on=("reference", "triton"), where=lambda call: compiled(call) or call.example.name not in REPEATS
)


@with_brief_examples
def test_any_strides_and_storage_offset(call):
    inputs = {name: strided(x) for name, x in call.inputs().items()}
    assert_alike(call.everything(inputs, upstream=lambda x: strided(wavy(x))), call.expected())


@every_call()
def test_a_stride_of_zero(call):
    def repeated(x):
        return x[:1].expand_as(x)

    inputs = call.inputs()
    name, queries = next(iter(inputs.items()))
    actual = call.everything(inputs | {name: repeated(queries)}, upstream=lambda x: repeated(wavy(x)))
    inputs[name] = repeated(queries).contiguous()
    assert_alike(actual, call.everything(inputs, upstream=lambda x: repeated(wavy(x)).contiguous()))


@with_brief_examples
def test_no_tokens_stay_connected_in_autograd(call):
    inputs = call.inputs(0)
    for name, x in call.everything(inputs).items():
        if name.startswith("result"):
            assert x.shape == (0, *call.expected()[name].shape[1:]) and x.dtype == call.expected()[name].dtype
        else:
            assert_identical(x, torch.zeros_like(inputs[name.removeprefix("gradient of ")]))


@every_call()
def test_nothing_is_written_to_inputs_results_or_upstream_gradients(call):
    inputs = call.inputs()
    leaves = call.leaves(inputs)
    results = call.run(**inputs | leaves)
    actual = {f"result {i}": x.detach() for i, x in enumerate(results)}
    upstream = [wavy(x) for x in results] if leaves else []
    for _ in range(2 if leaves else 0):  # the second pass reads what the first left of the saved tensors
        gradients = torch.autograd.grad(results, list(leaves.values()), upstream, retain_graph=True)
        actual |= {f"gradient of {name}": x for name, x in zip(leaves, gradients, strict=True)}
    call.assert_repeats(actual, call.expected())
    assert_identical(inputs, call.inputs())
    assert_identical(upstream, [wavy(x) for x in upstream])


class Room:
    """One allocation, in which each tensor's last row lies `reach` elements or more after its first.

    Rows start a multiple of SLOT apart, and each tensor has its own place within a slot. On a CPU, the
    pages between stay untouched.
    """

    def __init__(self, device, reach):
        self.memory = torch.empty(4 * (reach + 16 * SLOT), dtype=torch.uint8, device=device)
        self.reach, self.used = reach, 0

    def spread(self, tensor):
        row, first = tensor[0].contiguous(), self.used // tensor.element_size()
        self.used += -(-row.nbytes // 512) * 512
        assert self.used <= SLOT
        stride = -(-self.reach // (max(len(tensor) - 1, 1) * SLOT)) * SLOT
        return self.memory.view(tensor.dtype).as_strided(tensor.shape, (stride, *row.stride()), first).copy_(tensor)


def spread_call(call, inputs, reach):
    room = Room(call.site.device, reach)
    # With `.data`, writing one tensor does not count as changing those that autograd has saved.
    inputs = {name: room.spread(x).data for name, x in inputs.items()}
    return call.everything(inputs, upstream=lambda x: room.spread(wavy(x)))


@with_brief_examples
def test_rows_that_reach_past_2_to_the_31_elements(call):
    inputs = call.inputs(12)
    # On a GPU, this also compiles while others have the memory.
    expected = spread_call(call, inputs, SLOT) if on_gpu(call) else call.expected()
    with large_allocation(call.site.device, 12):
        actual = spread_call(call, inputs, 2**31)
    assert_alike(actual, expected)


def last_rows(call, lead):
    results = call.everything(call.inputs(lead=lead), upstream=lambda x: behind(wavy(x[lead:]), lead, 0))
    return {name: results[name][-len(wanted) :].clone() for name, wanted in call.expected().items()}


@every_kernel_call
def test_whole_tensors_past_2_to_the_31_elements(call):
    """The usual call, at the end of so many idle queries that they and their results or gradients pass that size."""
    queries, result = next(iter(call.inputs().values()))[0].numel(), call.expected()["result 0"][0].numel()
    result = queries if call.example.writes else result  # a cache does not grow with the idle rows
    assert_alike(last_rows(call, 1000), call.expected())  # compiles while others have the memory
    with large_allocation("cuda", 60):
        actual = last_rows(call, 2**31 // (result if 2 * result >= queries else queries) + 1)
    assert_alike(actual, call.expected())


@every_call(where=lambda call: call.example.lse)
def test_a_row_with_no_visible_key(call):
    idle = 3
    inputs = call.inputs(lead=idle)
    results = call.everything(inputs, upstream=lambda x: behind(wavy(x[idle:]), idle, 1))
    lse = results["result 1"]
    assert lse.dtype == torch.float32 and lse.shape == inputs["q"].shape[:2]
    torch.testing.assert_close(lse[:idle], inputs.get("sink", lse.new_tensor(-torch.inf)).expand_as(lse[:idle]))
    assert not any(results[name][:idle].any() for name in results.keys() & ("result 0", "gradient of q"))
    expected = {name: x for name, x in call.expected().items() if name != "gradient of sink"}
    assert_alike({name: results[name][-len(x) :] for name, x in expected.items()}, expected)
