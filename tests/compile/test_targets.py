"""Every shipped tile table compiles for its targets and fits their shared memory. No GPU is used."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.compile.calls import PORTABLE
from tests.compile.offline import TARGETS

MOST_SPILLED_BYTES = 512  # per thread; a tile that is too large for its registers spills kilobytes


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
