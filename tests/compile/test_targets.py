"""Every shipped tile table compiles for its targets and fits their shared memory. No GPU is used."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import longspan
from tests.compile.calls import PORTABLE
from tests.compile.offline import TARGETS

MOST_SPILLED_BYTES = 512  # per thread; a tile that is too large for its registers spills kilobytes
SPARSE_FORWARD = """
import torch, longspan
from tests.compile.offline import pretend, resources

compiled, q = pretend("sm_90"), torch.zeros(64, 64, 576, dtype=torch.bfloat16)
longspan.sparse_mla(q, q[:, :1], torch.zeros(64, 1, 64).int(), scale=0.1, value_dim=512, backend="hopper")
print(resources(compiled[-1])["serialised"])
"""


@pytest.mark.parametrize(("architecture", "backend"), [("sm_90", "hopper"), *((name, "triton") for name in TARGETS)])
def test_kernels_fit(architecture, backend):
    operators = ["hopper"] if backend == "hopper" else [call.__name__ for call in PORTABLE]
    # A process of its own, since a process either interprets or compiles.
    process = subprocess.run(
        [sys.executable, "-m", "tests.compile.calls", architecture, *operators],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"},  # a seventh less time
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-3000:]
    kernels = [json.loads(line) for line in process.stdout.splitlines()]
    missing = set(operators) - {kernel["operator"] for kernel in kernels}
    assert missing == ({"quantize"} if architecture == "sm_80" else set())  # which has no fp8
    assert not [kernel for kernel in kernels if kernel["shared"] > TARGETS[architecture][1]]
    assert not [kernel for kernel in kernels if kernel["spilled"] > MOST_SPILLED_BYTES]
    assert not [kernel for kernel in kernels if kernel["serialised"]]


def test_a_role_with_too_few_registers_is_seen_as_serialised(tmp_path):
    shutil.copytree(Path(longspan.__file__).parent, tmp_path / "longspan")
    kernel = tmp_path / "longspan/ops/sparse_mla/hopper_forward.py"
    kernel.write_text(kernel.read_text().replace("[176, 176, 40]", "[144, 144, 40]"))
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(tmp_path)}
    script = [sys.executable, "-c", SPARSE_FORWARD]
    process = subprocess.run(script, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert process.stdout.split() == ["True"], process.stderr[-3000:]
