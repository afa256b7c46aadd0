"""The torchrun example learns, and its losses are one process's."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.parallel.launch import LOOPBACK

EXAMPLE = Path(__file__).parents[2] / "examples/train_dsa_parallel.py"


@pytest.mark.parametrize(
    ("device", "ranks", "tolerance"), [("cpu", 2, 1e-4), pytest.param("cuda", 1, 1e-2, marks=pytest.mark.gpu)]
)
def test_the_example_matches_one_process(device, ranks, tolerance):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *torchrun, EXAMPLE, "--device", device]
    process = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr

    printed = re.findall(r"language (\S+), indexer (\S+)", process.stdout)
    sharded, alone = torch.tensor([[float(x) for x in pair] for pair in printed]).view(2, 10, 2)
    torch.testing.assert_close(sharded, alone, rtol=tolerance, atol=0)
    assert (sharded[-1] < sharded[0]).all(), process.stdout
