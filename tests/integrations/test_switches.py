"""One setting or line switches longspan on in a host's own processes. Without it nothing changes."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from longspan.integrations import vllm_omni, vllm_omni_plugin, xtuner
from tests.integrations import stand_ins
from tests.integrations.hosts import assert_all_accurate, documented, run_documented
from tests.support.sites import ON_GPU

ROOT = Path(__file__).parents[2]
SETTING = dict([documented("vllm serve", "sh").split()[0].split("=")])


@pytest.fixture(autouse=True)
def switched_off(monkeypatch):
    for name in (*SETTING, "VLLM_PLUGINS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python with a fresh install of longspan first on its path, entry points and all."""
    project, site = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("site")
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)

    def run(*args, **variables):
        path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "TRITON_INTERPRET": "0"} | variables
        process = subprocess.run([sys.executable, *args], cwd=ROOT, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    run("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", site, project)
    return run


def needs(host):
    return pytest.mark.skipif(ON_GPU or find_spec(host) is None, reason=f"needs {host}, on a machine without a GPU")


def report(folder):
    contents = json.loads((folder / "report.json").read_text())
    return {"results": torch.tensor(contents["results"])}, contents["called"]


@pytest.mark.parametrize(
    ("variables", "on"),
    [
        ({}, False),
        ({"OMNI_LONGSPAN": "1"}, True),
        ({"OMNI_LONGSPAN": " 1 "}, True),
        ({"OMNI_LONGSPAN": "0"}, False),
        ({"OMNI_LONGSPAN": ""}, False),
        ({"VLLM_PLUGINS": "other,longspan"}, True),
        ({"VLLM_PLUGINS": "longspan_other"}, False),
        ({"VLLM_PLUGINS": "longspan", "OMNI_LONGSPAN": "0"}, False),
    ],
)
def test_the_plugin_obeys_its_setting(variables, on, monkeypatch):
    attention, layers, modeling = stand_ins.magi2(monkeypatch)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    vllm_omni_plugin.load()
    ours = (vllm_omni.packed_attention_with_sink, vllm_omni.swiglu7, vllm_omni.swiglu7)
    theirs = (stand_ins.host_attention, stand_ins.host_swiglu7, stand_ins.host_swiglu7)
    assert (attention.packed_attention_with_sink, layers.swiglu7, modeling.swiglu7) == (ours if on else theirs)


@pytest.mark.parametrize("text", ["2", "yes", "off"])
def test_the_plugin_refuses_a_setting_that_it_cannot_read(text, monkeypatch):
    monkeypatch.setenv("OMNI_LONGSPAN", text)
    with pytest.raises(ValueError, match=f"OMNI_LONGSPAN must be 1 or 0, got '{text}'"):
        vllm_omni_plugin.load()


LOAD_PLUGIN = """
from importlib.metadata import entry_points
entry_points(group="vllm_omni.general_plugins")["longspan"].load()()
"""


def test_an_installed_plugin_loads_nothing_unless_asked(python):
    check = "import sys, torch; print({'vllm_omni', 'triton'} & {*sys.modules}, torch.cuda.is_initialized())"
    assert python("-c", LOAD_PLUGIN + check).strip() == "set() False"


def test_an_installed_plugin_follows_the_documented_setting(python):
    host = "import pytest; from tests.integrations import stand_ins; host = stand_ins.magi2(pytest.MonkeyPatch())"
    check = "print(host[0].packed_attention_with_sink.__module__, host[2].swiglu7.__module__)"
    assert python("-c", host + LOAD_PLUGIN + check, **SETTING).split() == 2 * [vllm_omni.__name__]


@needs("vllm_omni")
def test_host_worker(python, tmp_path):
    log = python("-m", "tests.integrations.vllm_omni_worker", tmp_path)
    stock, called = report(tmp_path)
    assert called == ["vllm_omni.packed_attention_with_sink", "vllm_omni.swiglu7"]
    assert "longspan is on" not in log

    log = python("-m", "tests.integrations.vllm_omni_worker", tmp_path, **SETTING)
    actual, called = report(tmp_path)
    assert called == ["longspan.attention", "longspan.swiglu7"]
    assert "longspan is on" in log
    assert_all_accurate(actual, stock, stock, torch.float32)


def test_install_patches_the_layers_built_after_it(monkeypatch):
    config = stand_ins.dsa_config(monkeypatch)
    before = config("torch").build(8)
    run_documented("xtuner.install")
    build = config.build
    xtuner.install()
    assert config.build is build

    after = config("torch").build(8, layer_idx=3)
    assert before.sparse_mla_func is stand_ins.host_sparse_mla
    assert (after.sparse_mla_func, after.indexer.dsa_topk_indices_func) == (xtuner.sparse_mla, xtuner.dsa_topk_indices)
    assert after.built_with == (8, 3)


@needs("xtuner")
def test_host_trainer(python, tmp_path):
    def train(name, line):
        folder = tmp_path / name
        folder.mkdir()
        recipe = f"from tests.integrations.xtuner_trainer import small_glm\ntrainer = small_glm({str(folder)!r})\n"
        (folder / "config.py").write_text(line + recipe)
        python("-m", "tests.integrations.xtuner_trainer", folder)
        return report(folder)

    stock, called = train("stock", "")
    assert called == ["xtuner.torch_dsa_topk_indices", "xtuner.torch_sparse_mla"]
    actual, called = train("switched", documented("xtuner.install"))
    assert called == ["longspan.select_topk", "longspan.sparse_mla"]
    assert stock["results"].shape == (3, 2)
    assert_all_accurate(actual, stock, stock, torch.float32)
