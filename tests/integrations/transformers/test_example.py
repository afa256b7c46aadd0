"""examples/train_glm.py: tiny on a CPU, full size on a GPU."""

import pytest
import torch

from examples import train_glm
from longspan.integrations.recipe import VARIABLE
from longspan.ops.select import library
from tests.integrations.transformers.models import devices, needs

pytestmark = needs("glm_moe_dsa")


@pytest.fixture
def room(device, request):
    if device == "cuda":
        request.getfixturevalue("much_gpu_memory")


@devices
def test_the_loss_falls_with_the_recipes_chunk(device, room, monkeypatch, capsys):
    monkeypatch.setenv(VARIABLE, "2048")
    chunks, select = set(), library.select_topk
    monkeypatch.setattr(library, "select_topk", lambda call: chunks.add(call.query_chunk_size) or select(call))
    losses = train_glm.main(["--device", device, "--steps", "10"])["longspan"]
    assert chunks == {2048}
    assert max(losses[-3:]) < 0.8 * losses[0]
    assert "longspan step 10: loss" in capsys.readouterr().out


@devices
def test_the_loss_curve_is_that_of_stock_transformers(device, room):
    tokens, tolerance = (300, 1e-3) if device == "cpu" else (4096, 2e-2)  # float32; bfloat16
    curves = train_glm.main(["--device", device, "--tokens", str(tokens), "--steps", "6", "--compare"])
    torch.testing.assert_close(curves["longspan"], curves["stock"], rtol=tolerance, atol=0)


def test_packing_loses_no_byte():
    batches = train_glm.packed_batches([b"abc", b"defghij"], 4, "cpu")
    rows = [next(batches) for _ in range(3)]
    assert [bytes(row["input_ids"][0].tolist()) for row in rows] == [b"abcd", b"efgh", b"ijab"]
    assert [row["position_ids"][0].tolist() for row in rows] == [[0, 1, 2, 0], [0, 1, 2, 3], [0, 1, 0, 1]]


def test_a_bad_chunk_setting_stops_it_at_once(monkeypatch, capsys):
    monkeypatch.setenv(VARIABLE, "-1")
    with pytest.raises(SystemExit):
        train_glm.main([])
    assert f"{VARIABLE} must be a positive integer" in capsys.readouterr().err
