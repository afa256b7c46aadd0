"""Kernels whose tiles have two swizzles, which `ptxas` miscompiles unless their descriptors are summed in halves."""

import pytest
import torch
import triton

from longspan.device import ptxas
from tests.attention.cases import attend, check_against, operands
from tests.attention.oracle import dense_attention
from tests.compile.offline import python_output
from tests.support.sites import Site

WIDE, NARROW = 0x4000004000000002, 0xC000001000000020 - 2**64
PTX = f"""
add.s64 %rd2, %rd1, {WIDE};
add.s64 %rd3, %rd1, {NARROW};
add.s64 %rd4, %rd2, -2;
add.s64 %rd5, %rd9, {WIDE};
wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {{%r1,%r2}}, %rd2, %rd3, %p1, 1, 1, 0, 1;
wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {{%r1,%r2}}, %rd2, %rd4, %p1, 1, 1, 0, 1;
"""
# From 3.9, Triton's PTX has no such sums. The script then declares the kernel at risk, to reach the second assembly.
HAS_SUMS = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)
SCRIPT = """
import torch, longspan
from longspan.device import ptxas
from tests.compile.offline import pretend

compiled, ptxas.FIRST_SOUND = pretend("sm_90"), %s
at_risk, in_halves = ptxas.at_risk, ptxas.in_halves
ptxas.at_risk = lambda ptx: at_risk(ptx) or not %s
# As if a process with a newer assembler had cached it.
ptxas.in_halves = lambda ptx: in_halves(ptx).replace(".version ", ".version 1") + "// rewritten"
longspan.attention(*(torch.zeros(99, 1, dim + 1).half()[..., 1:] for dim in (64, 64, 8)), backend="triton")
print("// rewritten" in compiled[0].asm["ptx"], at_risk(compiled[0].asm["ptx"]))
"""


def test_only_the_sums_of_descriptors_are_split():
    assert ptxas.at_risk(PTX) and not ptxas.at_risk(PTX.replace(str(NARROW), str(WIDE + 2)))
    before, after = PTX.splitlines(), ptxas.in_halves(PTX).splitlines()
    assert after[3:] == before[3:]
    assert f"add.u32 low, low, 2; add.u32 high, high, {0x40000040}; mov.b64 %rd2," in after[1]
    assert f"add.u32 low, low, 32; add.u32 high, high, {0xC0000010}; mov.b64 %rd3," in after[2]


@pytest.mark.slow
@pytest.mark.parametrize(("first_sound", "rewritten"), [((99, 0), True), ((12, 0), False)])
def test_a_launch_is_rewritten_only_for_a_faulty_assembler(first_sound, rewritten):
    output = python_output("-c", SCRIPT % (first_sound, HAS_SUMS))
    assert output.split() == [str(rewritten), str(HAS_SUMS and not rewritten)]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dim", "value_dim"), [(192, 8), (256, 32), (128, 16), (64, 32), (32, 16), (16, 128), (32, 256)]
)
def test_unequal_dims_in_rows_that_cannot_be_pipelined(dim, value_dim):
    site = Site("triton", "cuda")
    inputs = operands(site, 300, 333, 2, 1, dim, value_dim, dtype=torch.bfloat16)
    options = {"causal": True, "softcap": 50.0}

    def at_odd_addresses(sink, **tensors):
        shifted = {name: torch.nn.functional.pad(x, (1, 0))[..., 1:] for name, x in tensors.items()}
        return attend(site, **options)(**shifted, sink=sink)

    check_against(site, at_odd_addresses, lambda **inputs: dense_attention(**inputs, **options), inputs)
