"""The MAGI-2 example runs, reports, and holds no tokens x tokens buffer."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.support.sites import ON_GPU

SCRIPT = str(Path(__file__).parents[2] / "examples/magi2_block.py")


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [SCRIPT, *arguments])
        runpy.run_path(SCRIPT, run_name="__main__")
        return capsys.readouterr().out

    return run


def peak_mib(report):
    return int(re.search(r"Peak memory: ([\d,]+) MiB", report)[1].replace(",", ""))


@pytest.mark.skipif(ON_GPU, reason="the example takes the GPU where there is one")
def test_it_runs_on_a_cpu(run):
    report = run("--tokens", "200", "--sequences", "2", "--steps", "2")
    assert re.findall(r"Step (\d)/2: loss 1\.\d+, gradient norm \d\.\d*[1-9].* backward [\d.]+ ms", report) == [
        "1",
        "2",
    ]
    assert peak_mib(report) > 0


@pytest.mark.gpu
def test_memory_is_linear_up_to_full_size(run, much_gpu_memory):
    half, full = run("--tokens", "28672", "--steps", "1"), run("--steps", "1")
    assert "1 x 57,344 tokens" in full
    assert peak_mib(half) < peak_mib(full) <= 2.1 * peak_mib(half)


def test_a_wrong_size_is_named(run, capsys):
    with pytest.raises(SystemExit):
        run("--tokens", "0")
    assert "--tokens: must be a positive integer, got 0" in capsys.readouterr().err
