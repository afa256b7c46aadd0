"""Multimodal families: the text model is patched, and the towers are left as they are."""

import pytest
import torch
import transformers

import longspan
from longspan.integrations.transformers.families import decoder_of
from tests.integrations.transformers.images import labelled, with_images, without_key_biases
from tests.integrations.transformers.models import assert_same, pair, stock_model
from tests.integrations.transformers.packing import results
from tests.integrations.transformers.test_generation import generate

multimodal = pytest.mark.parametrize("family", ["hy_v4_vl", "mistral_large4", "dots3_note"])


@multimodal
def test_a_step_and_generate_with_images(family):
    """The first image opens its row, where its tokens share the lowest position in time."""
    (stock, model), batch = pair(family), with_images(family, [0, 3])
    longspan.patch(model, fused_loss=True).activation_checkpointing_enable()
    actual, expected = (without_key_biases(results(each, labelled(batch))) for each in (model, stock))
    assert_same(actual, expected)
    assert any(x is not None and x.any() for name, x in actual.items() if ".vision_tower." in name)
    ids = batch.pop("input_ids")
    assert_same(*(generate(each, ids, **batch, max_new_tokens=3) for each in (model, stock)))


@pytest.mark.parametrize("axes", [3, 4])
@torch.no_grad()
def test_positions_in_time_height_and_width_mark_packed_documents(axes):
    stock, model = pair("hy_v4_vl")
    first, second = with_images("hy_v4_vl", [3], after=9), with_images("hy_v4_vl", [0])
    positions = [stock.model.get_rope_index(**each)[0] for each in (first, second)]
    if axes == 4:
        positions = [torch.cat([torch.arange(x.shape[2])[None, None], x]) for x in positions]
    both = {
        name: torch.cat([x, second[name]], 0 if name.startswith(("pixel", "image")) else 1) for name, x in first.items()
    }
    expected = torch.cat([stock(**each).logits for each in (first, second)], 1)
    assert_same({"logits": model(**both, position_ids=torch.cat(positions, 2)).logits}, {"logits": expected})


@multimodal
@pytest.mark.parametrize("way", ["patch", "from_pretrained", "set_attn_implementation"])
@torch.no_grad()
def test_only_the_text_model_changes(family, way, tmp_path):
    model, batch = stock_model(family), with_images(family, [2])
    expected, config = model(**batch).logits, model.config
    longspan.register()
    if way == "patch":
        longspan.patch(model)
        assert config._attn_implementation == config.text_config._attn_implementation == "eager"  # others may hold it
    elif way == "from_pretrained":
        model.save_pretrained(tmp_path)
        model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, attn_implementation="longspan")
    else:
        model.set_attn_implementation("longspan")
    assert_same({"logits": model(**batch).logits}, {"logits": expected})
    tower, decoder = model.model.vision_tower, decoder_of(model)
    assert decoder.config is model.config.text_config and tower.config is model.config.vision_config
    assert model.config._attn_implementation == decoder.config._attn_implementation == "longspan"
    assert tower.config._attn_implementation == ("sdpa" if way == "from_pretrained" else "eager")
    assert "longspan" in type(decoder.layers[0]).__module__
    assert not any("longspan" in type(module).__module__ for module in tower.modules())
