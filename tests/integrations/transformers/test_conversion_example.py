"""examples/convert_to_dsa.py."""

import pytest

from tests.integrations.transformers.models import needs

pytest.importorskip("matplotlib")
pytestmark = needs("deepseek_v32")


@pytest.fixture
def example():
    from examples import convert_to_dsa

    return convert_to_dsa


def test_the_warm_up_teaches_the_indexers_and_leaves_the_model_alone(example, tmp_path):
    options = ["--device", "cpu", "--tokens", "48", "--topk", "6", "--steps", "30", "--plot", str(tmp_path / "a.png")]
    dense_loss, points = example.main(options)
    warm_up, sparse = ([point for point in points if point.stage == stage] for stage in ("warm-up", "sparse"))
    assert [point.language_loss for point in warm_up] == pytest.approx([dense_loss] * len(warm_up), rel=1e-5)
    assert warm_up[-1].indexer_loss < 0.5 * warm_up[0].indexer_loss
    assert warm_up[0].mass + 0.2 < warm_up[-1].mass == sparse[0].mass < 1
    assert sparse[-1].language_loss < sparse[0].language_loss
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_short_text_stops_it_at_once(example, tmp_path, capsys):
    (tmp_path / "short").write_text("Too short.")
    with pytest.raises(SystemExit):
        example.main(["--text", str(tmp_path / "short")])
    assert "the text must have at least 2,560 bytes" in capsys.readouterr().err
