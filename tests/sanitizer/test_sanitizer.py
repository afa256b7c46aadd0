"""Every kernel under compute-sanitizer. With SANITIZER_LOGS set to a folder, the full outputs are kept there."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import longspan
from tests.sanitizer.calls import GROUPS
from tests.sanitizer.races import EXPLAINED, Explanation, races_in
from tests.support.kernels import entry_kernels
from tests.support.operators import EXAMPLES

TIMEOUT = 200  # seconds, with a cold cache of kernels
OPTIONS = {
    "memcheck": ["--padding", "4096", "--print-limit", "20", "--report-api-errors", "no"],
    "racecheck": ["--racecheck-report", "analysis", "--print-limit", "0"],
}
needs_sanitizer = pytest.mark.skipif(shutil.which("compute-sanitizer") is None, reason="needs compute-sanitizer")


def sanitized(tool, name):
    """The output of a group's calls. Each tensor is an allocation of its own, so that an overrun leaves it."""
    names = {kernel.rpartition(".")[2] for kernel in entry_kernels()} | {"_planted_kernel"}
    command = ["compute-sanitizer", "--tool", tool, "--show-backtrace", "no", *OPTIONS[tool]]
    for kernel in sorted(names):
        command += ["--kernel-name", f"kne={kernel}"]
    with subprocess.Popen(
        [*command, sys.executable, "-m", "tests.sanitizer.calls", name, tool],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "TRITON_DISABLE_LINE_INFO": "0"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=TIMEOUT)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = f"{process.communicate()[0]}\nNo end after {TIMEOUT} s."
    if "SANITIZER_LOGS" in os.environ:
        Path(os.environ["SANITIZER_LOGS"], f"{tool}-{name}.txt").write_text(output)
    return output


def assert_launched_its_kernels(name, output):
    if (listed := re.search(r'^\[".*"\]$', output, re.MULTILINE)) is None:
        pytest.fail(f"the calls did not finish:\n{output[:1500]}\n...\n{output[-1000:]}", pytrace=False)
    assert GROUPS[name].kernels() <= set(json.loads(listed[0])) <= entry_kernels().keys()


@pytest.mark.gpu
@needs_sanitizer
@pytest.mark.parametrize("name", GROUPS)
def test_memcheck(name):
    output = sanitized("memcheck", name)
    assert_launched_its_kernels(name, output)
    if "ERROR SUMMARY: 0 errors" not in output:
        pytest.fail(output[:2500], pytrace=False)


@pytest.mark.gpu
@needs_sanitizer
def test_memcheck_sees_a_kernel_write_one_element_too_many():
    output = sanitized("memcheck", "control")
    assert re.search(r"Invalid __global__ write.*\s.*_planted_kernel", output), output[:2500]


@pytest.mark.gpu
@needs_sanitizer
@pytest.mark.parametrize("name", GROUPS)
def test_racecheck(name):
    output = sanitized("racecheck", name)
    folders = {Path(longspan.__file__).parent.joinpath(*kernel.split(".")[:-2]) for kernel in GROUPS[name].kernels()}
    races = races_in(output, [path for folder in folders for path in folder.glob("*.py")])
    unexplained = [race for race in sorted(races) if not any(known.covers(race) for known in EXPLAINED)]
    if unexplained:
        pytest.fail("\n".join(f"{races[race]} x {race}" for race in unexplained), pytrace=False)
    assert_launched_its_kernels(name, output)
    assert races or "RACECHECK SUMMARY: 0 hazards" in output, output[:2500]


def test_the_groups_cover_every_kernel_and_example():
    assert set().union(*(group.kernels() for group in GROUPS.values())) == entry_kernels().keys()
    assert {name for group in GROUPS.values() for name in group.examples} >= {example.name for example in EXAMPLES}


def test_reports_are_summed_by_their_pair_of_lines(tmp_path):
    source = tmp_path / "tiles.py"
    source.write_text("tile.store(x)\ntile.load()\n")
    output = f"""
========= Error: Race reported between Write access at _forward_kernel+0x5a0 in {source}:1
=========     and Read access at _forward_kernel+0x6b0 in tiles.py:2 [100 hazards]
=========     and Read access at _forward_kernel+0x6c0 in tiles.py:2 [28 hazards]
========= Warning: Race reported between Write access at choose_kernel+0x10
=========     and Write access at choose_kernel+0x10 [1 hazard]
"""
    races = races_in(output, [source])
    assert races == {
        ("_forward_kernel", "Error: Write/Read", "tiles.py:1: tile.store(x)", "tiles.py:2: tile.load()"): 128,
        ("choose_kernel", "Warning: Write/Write", "unknown line", "unknown line"): 1,
    }
    known = Explanation("forward", "Write/Read", "store", "load", "An mbarrier orders them.")
    assert [known.covers(race) for race in races] == [True, False]
