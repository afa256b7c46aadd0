"""Every shipped tile table compiles for its targets and fits their shared memory. No GPU is used."""

import json
import shutil
from pathlib import Path

import pytest

import longspan
from tests.compile.calls import PORTABLE
from tests.compile.offline import TARGETS, python_output

pytestmark = pytest.mark.slow

MOST_SPILLED_BYTES = 512  # per thread; a tile that is too large for its registers spills kilobytes
SPARSE_FORWARD = """
import torch, longspan
from tests.compile.offline import pretend, resources

compiled, q = pretend("sm_90"), torch.zeros(64, 64, 576, dtype=torch.bfloat16)
longspan.sparse_mla(q, q[:, :1], torch.zeros(64, 1, 64).int(), scale=0.1, value_dim=512, backend="hopper")
print(resources(compiled[-1])["serialised"])
"""


@pytest.mark.parametrize(
    ("architecture", "backend"),
    [("sm_90", "hopper"), *(pytest.param(name, "triton", marks=pytest.mark.wide) for name in TARGETS)],
)
def test_kernels_fit(architecture, backend):
    operators = ["hopper"] if backend == "hopper" else [call.__name__ for call in PORTABLE]
    report = python_output("-m", "tests.compile.calls", architecture, *operators)
    kernels = [json.loads(line) for line in report.splitlines()]
    missing = set(operators) - {kernel["operator"] for kernel in kernels}
    assert missing == ({"quantize"} if architecture == "sm_80" else set())  # which has no fp8
    assert not [kernel for kernel in kernels if kernel["shared"] > TARGETS[architecture][1]]
    assert not [kernel for kernel in kernels if kernel["spilled"] > MOST_SPILLED_BYTES]
    assert not [kernel for kernel in kernels if kernel["serialised"]]


def test_every_variant_traces_and_every_branch_is_in_one():
    unreached = python_output("-m", "tests.compile.variants").splitlines()
    assert [line.partition(":")[0] for line in unreached] == ["longspan.device.maths.dot"]  # its interpreter's branch


def test_200_lengths_need_no_new_variant():
    assert python_output("-m", "tests.compile.lengths") == ""


def test_a_role_with_too_few_registers_is_seen_as_serialised(tmp_path):
    shutil.copytree(Path(longspan.__file__).parent, tmp_path / "longspan")
    kernel = tmp_path / "longspan/ops/sparse_mla/hopper_forward.py"
    kernel.write_text(kernel.read_text().replace("[168, 168, ", "[144, 144, "))
    assert python_output("-c", SPARSE_FORWARD, PYTHONPATH=str(tmp_path)).split() == ["True"]
