"""What `patch` leaves alone, what it refuses, and the memory that it never takes."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
import transformers
from torch.utils._pytree import tree_map

import longspan
from longspan.integrations.transformers import MODEL_TYPES, inputs
from longspan.integrations.transformers.families import decoder_of
from tests.integrations.transformers.models import (
    TOKENS,
    LargestTensor,
    assert_same,
    families,
    pair,
    random_ids,
    sparse_families,
    stock_model,
    with_gradients,
)


@families
@pytest.mark.parametrize("batch", ["padded", "packed"])
def test_no_tensor_is_as_large_as_queries_x_keys(family, batch):
    """On a CPU the largest are the references' chunks of queries."""
    tokens = 2100
    model = longspan.patch(
        stock_model(family, num_attention_heads=2, num_key_value_heads=2, index_n_heads=2),
        **{"indexer_loss_weight": 1.0, "query_chunk_size": 256} if "moe_dsa" in family or "v32" in family else {},
    )
    ids, places = random_ids("cpu", 1, tokens), torch.arange(tokens)[None]
    arguments = {"attention_mask": places > 2} if batch == "padded" else {"position_ids": places % (tokens - 3)}
    with LargestTensor() as largest:
        model(ids, labels=ids, **arguments).loss.backward()
    assert tokens < largest.elements < tokens**2 / 2


@families
def test_weights_and_other_models_are_untouched(family):
    model = stock_model(family)
    sibling, ids = type(model)(model.config), random_ids("cpu")
    before, weights = sibling(ids).logits, {name: (x, x.clone()) for name, x in model.state_dict().items()}
    assert longspan.patch(model) is model
    assert list(model.state_dict()) == list(weights)
    for name, x in model.state_dict().items():
        assert x.data_ptr() == weights[name][0].data_ptr() and torch.equal(x, weights[name][1])
    after = sibling(ids, output_attentions=True)
    assert torch.equal(after.logits, before) and after.attentions[0].shape[-2:] == (TOKENS, TOKENS)
    assert not any("longspan" in type(module).__module__ for module in sibling.modules())


@families
def test_patching_twice_copying_and_pickling_keep_the_results(family):
    _, model = pair(family)
    ids, positions = random_ids("cpu"), torch.arange(TOKENS)[None] % 15
    expected = model(ids, position_ids=positions).logits
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), longspan.patch(model)):
        assert torch.equal(other(ids, position_ids=positions).logits, expected)
        assert len(other.model._forward_pre_hooks) == 1


@families
def test_a_saved_model_loads_as_a_stock_one(family, tmp_path):
    stock, model = pair(family)
    model.save_pretrained(tmp_path / "patched")
    stock.save_pretrained(tmp_path / "stock")
    for file in (tmp_path / "stock").iterdir():
        assert (tmp_path / "patched" / file.name).read_bytes() == file.read_bytes()
    loaded, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "patched"), random_ids("cpu")
    assert torch.equal(longspan.patch(loaded)(ids).logits, model(ids).logits)


@families
def test_a_base_model_takes_embeddings_and_reports_hidden_states(family):
    stock, patched = pair(family, head=transformers.AutoModel)
    embeddings = torch.randn(2, TOKENS, 32)
    actual, expected = (m(inputs_embeds=embeddings, output_hidden_states=True) for m in (patched, stock))
    assert_same(dict(enumerate(actual.hidden_states)), dict(enumerate(expected.hidden_states)))


class Adapted(torch.nn.Module):
    """Like a LoRA layer, whose `weight` is the base layer's alone."""

    def __init__(self, base, bias=False):
        super().__init__()
        self.base, self.weight = base, base.weight
        self.update = torch.nn.Linear(base.in_features, base.out_features, bias=bias)

    def forward(self, x):
        return self.base(x) + self.update(x)


@sparse_families
def test_an_adapter_on_the_absorbed_projection_counts(family):
    stock = stock_model(family)
    for layer in stock.model.layers:
        layer.self_attn.kv_b_proj = Adapted(layer.self_attn.kv_b_proj)
    patched, ids = longspan.patch(copy.deepcopy(stock)), random_ids("cpu")
    assert_same(*(with_gradients(model, model(ids).logits) for model in (patched, stock)))


def test_an_adapter_with_a_bias_on_the_absorbed_projection_is_refused():
    _, model = pair("glm_moe_dsa")
    attention = model.model.layers[1].self_attn
    attention.kv_b_proj = Adapted(attention.kv_b_proj, bias=True)
    with pytest.raises(ValueError, match=r"cannot have a bias, got kv_b_proj\.update\.bias"):
        model(random_ids("cpu"))


def add_device_map(model):
    """As accelerate does it, which rebuilds every container among the arguments as it moves their tensors."""

    def moved(self, *args, **kwargs):
        return self._old_forward(*args, **tree_map(lambda x: x, kwargs))

    for module in model.modules():
        module._old_forward, module.forward = module.forward, functools.partial(moved, module)


def remove_device_map(model):
    for module in model.modules():
        module.forward = vars(module).pop("_old_forward")


@sparse_families
@pytest.mark.parametrize("steps", ["add patch", "patch add", "add patch remove", "add remove patch"])
def test_a_device_map_keeps_the_patch_and_the_indexer_loss(family, steps):
    model, ids = stock_model(family), random_ids("cpu")
    patch = functools.partial(longspan.patch, indexer_loss_weight=1.0)
    expected = patch(copy.deepcopy(model))(ids, labels=ids).loss
    for step in steps.split():
        {"add": add_device_map, "remove": remove_device_map, "patch": patch}[step](model)
    assert model(ids, labels=ids).loss == expected


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_base_models_take_their_arguments_in_the_expected_order(model_type):
    names = inspect.signature(decoder_of(stock_model(model_type)).forward).parameters
    assert tuple(name.replace("past_key_values", "cache") for name in names)[:6] == inputs.POSITIONAL


SQUARE = torch.zeros(2, 1, TOKENS, TOKENS)


@families
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output_attentions": True}, "output_attentions is not supported"),
        ({"is_causal": False}, "is_causal=False is not supported"),
        ({"attention_mask": SQUARE}, r"2D padding mask .* got a 4D mask of shape \[2, 1, 24, 24\]"),
        ({"attention_mask": torch.ones(2, TOKENS - 1)}, r"attention_mask must .*\[2, 23\]"),
        ({"attention_mask": torch.ones(2, TOKENS + 1), "use_cache": False}, r"attention_mask must .* got .*25"),
        ({"attention_mask": torch.ones(2, TOKENS + 1)}, r"attention_mask must .* got .*25"),
        ({"attention_mask": torch.ones(1, TOKENS)}, r"attention_mask must .*\[1, 24\]"),
        ({"cu_seq_lens_q": torch.tensor([0, 30, 20])}, "cu_seq_lens_q must rise"),
    ],
)
def test_an_unsupported_call_names_the_cause(family, arguments, message):
    with pytest.raises(ValueError, match=message):
        longspan.patch(stock_model(family))(random_ids("cpu"), **arguments)


@pytest.mark.parametrize("family", ["glm_moe_dsa", "gpt_oss"])
def test_a_4d_mask_for_each_layer_type_is_refused(family):
    _, model = pair(family)
    with pytest.raises(ValueError, match="got a 4D mask"):
        model(random_ids("cpu"), attention_mask=dict.fromkeys(model.config.layer_types, SQUARE))


@families
def test_attention_dropout_is_refused_in_training_only(family):
    stock, model = pair(family, attention_dropout=0.1)
    ids = random_ids("cpu")
    with pytest.raises(ValueError, match=r"attention dropout is not supported.* got 0\.1"):
        model(ids)
    assert_same({"logits": model.eval()(ids).logits}, {"logits": stock.eval()(ids).logits})


@families
def test_packed_documents_cannot_continue_a_cache(family):
    _, model = pair(family)
    cache = model(random_ids("cpu")).cache
    with pytest.raises(ValueError, match="packed documents cannot continue a cache"):
        model(random_ids("cpu"), position_ids=torch.arange(TOKENS)[None] % 5, cache=cache)
    assert cache.get_seq_length() == TOKENS


@pytest.mark.parametrize("family", ["glm_moe_dsa", "llama"])
def test_a_checkpointed_layer_cannot_continue_a_cache(family):
    _, model = pair(family)
    cache = model(random_ids("cpu")).cache
    model.activation_checkpointing_enable()
    with pytest.raises(ValueError, match="a checkpointed layer cannot read a cache"):
        model(random_ids("cpu"), cache=cache)


def test_a_cache_without_room_for_index_keys_is_refused():
    with pytest.raises(ValueError, match=r"make it with DynamicCache\(config=model\.config\)"):
        pair("glm_moe_dsa")[1](random_ids("cpu"), cache=transformers.DynamicCache())


@pytest.mark.parametrize("family", ["gemma", "gemma2", "gemma3_text"])
def test_bidirectional_gemma_is_refused(family):
    with pytest.raises(ValueError, match="bidirectional attention"):
        longspan.patch(stock_model(family, use_bidirectional_attention=True))(random_ids("cpu"))


def test_an_unsupported_model_or_option_is_refused_with_nothing_changed():
    with pytest.raises(TypeError, match=r"must be a transformers\.PreTrainedModel .* got Linear"):
        longspan.patch(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="does not support 'gpt2' models; it takes glm_moe_dsa, "):
        longspan.patch(transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=12)))
    with pytest.raises(ValueError, match="are for models that have an indexer, got llama"):
        longspan.patch(stock_model("llama"), indexer_loss_weight=1.0)
    with pytest.raises(ValueError, match="needs a causal language model, got GlmMoeDsaModel"):
        longspan.patch(stock_model("glm_moe_dsa", head=transformers.AutoModel), indexer_loss_weight=1.0)

    model = stock_model("glm_moe_dsa")
    with pytest.raises(ValueError, match="indexer_loss_weight must not be negative"):
        longspan.patch(model, indexer_loss_weight=-1)
    with pytest.raises(ValueError, match="query_chunk_size must be a positive int, got 0"):
        longspan.patch(model, query_chunk_size=0)
    last = model.model.layers[-1]
    last.__class__ = type("Sharded", (type(last),), {})
    with pytest.raises(ValueError, match=r"model\.layers\.2 must be a plain GlmMoeDsaDecoderLayer, got Sharded"):
        longspan.patch(model)
    assert not any("longspan" in type(module).__module__ for module in model.modules())
