"""The package as a user meets it: installed elsewhere, imported, and run."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import longspan
from longspan._demo import runner
from longspan.ops.swiglu import reference

ROOT = Path(__file__).parents[1]


def python(*args, cwd=None, **variables):
    environment = os.environ | {"TRITON_INTERPRET": "0"} | variables
    process = subprocess.run([sys.executable, *args], cwd=cwd, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_import_loads_neither_triton_nor_transformers_nor_a_gpu():
    script = (
        "import sys, torch, longspan; print({'triton', 'transformers'} & {*sys.modules}, torch.cuda.is_initialized())"
    )
    assert python("-c", script).strip() == "set() False"


@pytest.mark.parametrize(
    ("prelude", "reason"), [("sys.modules['triton'] = None", "Triton is not installed"), ("", "TRITON_INTERPRET=1")]
)
def test_a_kernel_that_cannot_run_says_why(prelude, reason):
    script = f"""
import sys
{prelude}
import torch, longspan
print(longspan.swiglu7(torch.ones(1, 2)).shape)
try:
    longspan.swiglu7(torch.ones(1, 2), backend="triton")
except ValueError as error:
    print(error)
"""
    assert reason in python("-c", script)


def test_the_installed_version_is_the_packages_own():
    assert importlib.metadata.version("longspan") == longspan.__version__


def files_of(package):
    paths = [path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    return {path.relative_to(package): path.read_bytes() for path in paths}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_is_whole_and_runs_the_demo(source, tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        python("-m", "build", "--wheel", "--no-isolation", cwd=project)
        (requirement,) = (project / "dist").glob("*.whl")
    else:
        for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Test"]):
            subprocess.run(["git", *command], cwd=project, check=True, capture_output=True)
        requirement = f"git+{project.as_uri()}"
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--no-compile"]
    python("-m", "pip", "install", *options, "--target", site, requirement)

    assert files_of(site / "longspan") == files_of(project / "src/longspan")
    if source == "wheel":  # the other install has the same bytes
        script = "import runpy, longspan; print(longspan.__file__); runpy.run_module('longspan', run_name='__main__')"
        output = python("-c", script, cwd=tmp_path, PYTHONPATH=str(site))
        assert str(site) in output and "Every operator matches." in output


def test_the_demo_fails_on_a_mismatch(monkeypatch, capsys):
    swiglu = reference.swiglu
    monkeypatch.setattr(reference, "swiglu", lambda problem: swiglu(problem._replace(limit=None)))
    monkeypatch.setattr(runner, "CASES", [case for case in runner.CASES if case.__name__ == "swiglu7"])
    monkeypatch.setattr(sys, "argv", ["longspan"])
    assert runner.main() == 1
    assert "Mismatch in swiglu7." in capsys.readouterr().out
