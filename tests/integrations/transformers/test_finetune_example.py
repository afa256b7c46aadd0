"""examples/finetune_glm.py: tiny on a CPU, full width on a GPU."""

import importlib
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.integrations.transformers.models import devices, needs
from tests.parallel.launch import LOOPBACK

pytest.importorskip("trl")
pytestmark = [pytest.mark.slow, needs("glm_moe_dsa")]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    return importlib.import_module("finetune_glm")


@devices
def test_the_loss_falls_and_the_indexers_move(device, example, request, capsys):
    if device == "cuda":
        request.getfixturevalue("much_gpu_memory")
    tokens = 128 if device == "cpu" else 16_384
    trainer = example.main(["--device", device, "--tokens", str(tokens), "--steps", "6"])
    *steps, _ = trainer.state.log_history
    assert all(math.isfinite(step["loss"]) and 0 < step["indexer_loss"] < math.inf for step in steps)
    assert steps[-1]["loss"] < 0.95 * steps[0]["loss"]
    assert steps[-1]["num_tokens"] > 0.99 * 6 * tokens
    line = r"step \d: [\d,]+ tokens, loss [\d.]+, indexer loss [\d.]+, [\d.]+ s, peak [\d.]+ GiB"
    assert len(re.findall(line, capsys.readouterr().out)) == 6

    before = example.reduced_glm(device, example.VOCABULARY).state_dict()
    indexers = {name: x for name, x in trainer.model.named_parameters() if ".indexer." in name}
    assert len(indexers) == 15
    for name, tensor in indexers.items():
        assert trainer.optimizer.state[tensor]["exp_avg"].any(), name
        if not (tensor.dtype == torch.bfloat16 and name.endswith("k_norm.weight")):  # there, 1 + 2e-5 rounds to 1
            assert not torch.equal(tensor, before[name]), name


def test_under_torchrun_two_processes_share_each_row_and_get_the_losses_of_one(example, capsys):
    options = ["--device", "cpu", "--tokens", "64", "--steps", "2"]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, *torchrun, example.__file__, *options]
    process = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    example.main(options)
    shared, alone = (
        [float(x) for line in re.findall(r"(\d+) tokens, loss (\S+), indexer loss (\S+),", text) for x in line]
        for text in (process.stdout, capsys.readouterr().out)
    )
    assert len(shared) == 6 and shared == pytest.approx(alone, rel=1e-3)


def test_it_takes_a_users_text_and_tokenizer(example, tmp_path):
    documents = ["A short document.", "A longer one, which does not fit in a row. " * 4]
    tokenizer = example.train_tokenizer(documents[:1], 300)
    tokenizer.save_pretrained(tmp_path)
    paths = [tmp_path / name for name in "ab"]
    for path, document in zip(paths, documents, strict=True):
        path.write_text(document)
    options = ["--device", "cpu", "--tokens", "64", "--steps", "1", "--tokenizer", str(tmp_path), "--text"]
    trainer = example.main([*options, *map(str, paths)])
    expected = [token for document in documents for token in tokenizer.encode(document + example.END)]
    assert sorted(token for row in trainer.train_dataset for token in row["input_ids"]) == sorted(expected)


def test_empty_text_stops_it_at_once(example, tmp_path, capsys):
    (tmp_path / "empty").touch()
    with pytest.raises(SystemExit):
        example.main(["--text", str(tmp_path / "empty")])
    assert "the --text files are empty" in capsys.readouterr().err
