"""`register`, and the releases of transformers that `patch` takes."""

import subprocess
import sys

import pytest
import torch
import transformers

import longspan
from longspan.integrations.transformers import MODEL_TYPES, releases
from tests.integrations.transformers.models import TOKENS, families, pair, random_ids, stock_model

PACKED = {"position_ids": torch.arange(TOKENS)[None] % 15, "use_cache": True}  # stock would let the documents mix
FRESH_PROCESS = """
import sys, transformers, longspan
load = lambda: transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], attn_implementation="longspan")
try:
    load()
except ValueError:
    print("unknown")
longspan.register()
print(len(load().model._forward_pre_hooks))
"""


def pretend_release(monkeypatch, version):
    monkeypatch.setattr(releases.transformers, "__version__", version)
    releases._verify.cache_clear()


@pytest.mark.slow
def test_the_name_is_known_only_after_register(tmp_path):
    stock_model("llama").save_pretrained(tmp_path)
    process = subprocess.run([sys.executable, "-c", FRESH_PROCESS, tmp_path], capture_output=True, text=True)
    assert process.stdout.split() == ["unknown", "1"], process.stderr[-3000:]


@families
@pytest.mark.parametrize("way", ["from_pretrained", "a patched model's config", "set_attn_implementation"])
def test_a_model_that_asks_for_longspan_is_patched(family, way, tmp_path):
    stock, patched = pair(family)
    if way == "from_pretrained":
        stock.save_pretrained(tmp_path)
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="longspan")
    elif way == "set_attn_implementation":
        (model := stock).set_attn_implementation("longspan")
    else:
        (model := type(patched)(patched.config)).load_state_dict(patched.state_dict())
    ids = random_ids("cpu")
    torch.testing.assert_close(model(ids, **PACKED).logits, patched(ids, **PACKED).logits)


def test_other_models_load_as_ever_and_an_unsupported_one_is_refused():
    longspan.register()
    assert not stock_model("llama").model._forward_pre_hooks
    config = transformers.GPT2Config(n_layer=1, n_embd=12)
    with pytest.raises(ValueError, match="does not support 'gpt2' models"):
        transformers.AutoModel.from_config(config, attn_implementation="longspan")


@pytest.mark.parametrize(
    ("family", "version", "needed"), [("llama", "5.15.1", "5.16"), ("glm_moe_dsa", "5.25.1", "5.26")]
)
def test_a_release_older_than_the_familys_is_refused(family, version, needed, monkeypatch):
    model = stock_model(family)
    pretend_release(monkeypatch, version)
    with pytest.raises(RuntimeError, match=f"needs transformers {needed} or newer for {family}, found {version}"):
        longspan.patch(model)


@pytest.mark.parametrize("family", MODEL_TYPES)
def test_a_newer_release_is_verified_once_and_leaves_the_random_state_alone(family, monkeypatch):
    model = stock_model(family)
    pretend_release(monkeypatch, "5.28.0.dev0")
    state = torch.get_rng_state()
    with torch.inference_mode():
        longspan.patch(longspan.patch(model))
    assert releases._verify.cache_info().misses == 1 and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("family", ["glm_moe_dsa", "gpt_oss"])
def test_a_newer_release_is_verified_while_a_model_loads(family, monkeypatch, tmp_path):
    stock_model(family).save_pretrained(tmp_path)
    longspan.register()
    pretend_release(monkeypatch, "6.0.0")
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert load(tmp_path, attn_implementation="longspan", dtype=torch.bfloat16).model._forward_pre_hooks
    assert releases._verify.cache_info().currsize == 1


@families
def test_a_newer_release_that_computes_something_else_is_refused_with_nothing_changed(family, monkeypatch):
    model = stock_model(family)
    modeling = sys.modules[type(model).__module__]
    eager = modeling.eager_attention_forward
    monkeypatch.setattr(modeling, "eager_attention_forward", lambda m, q, *rest, **kw: eager(m, 1.1 * q, *rest, **kw))
    pretend_release(monkeypatch, "5.30.0")
    with pytest.raises(
        RuntimeError, match=rf"on transformers 5\.30\.0, a tiny patched {family} .* differ in the logits"
    ):
        longspan.patch(model)
    assert not model.model._forward_pre_hooks
