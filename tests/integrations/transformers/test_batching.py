"""transformers' continuous batching on a patched model, against the stock eager model's logits."""

import copy
import gc
import types

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers.generation.continuous_batching import model_runner

import longspan
from longspan.integrations.transformers import batching, batching_step, releases
from longspan.integrations.transformers.families import FAMILIES, installed_release
from tests.integrations.transformers.invariant import RoundedOnce, invariant_layers, watched_operators
from tests.integrations.transformers.models import (
    VOCABULARY,
    assert_same,
    pair,
    random_ids,
    stock_model,
    with_gradients,
)

PAGE_SIZE = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
SMALL = {"num_blocks": 48, "max_batch_tokens": 20, "return_logprobs": True}  # longer prompts go in chunks
NEW_TOKENS = 5
DENSE = [name for name, family in FAMILIES.items() if not family.sparse and name != "mimo_v2_flash"]
LATENT = ("deepseek_v3", "glm4_moe_lite")


@pytest.fixture(autouse=True)
def no_collections(monkeypatch):
    """A manager collects garbage several times as it stops, which takes longer than all the rest."""
    monkeypatch.setattr(gc, "collect", lambda *_: 0)


def random_prompts():
    """One crosses a page of 16 while it decodes, and the last begins with two pages of the first."""
    prompts = [torch.randint(VOCABULARY, (length,)).tolist() for length in (37, 1, 14, 3)]
    return [*prompts[:3], prompts[0][:32] + prompts[3]]


def served(model, prompts, page_size=16, **changes):
    settings = SMALL | {PAGE_SIZE: page_size} | changes
    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(**settings),
    )
    assert [result.error for result in results.values()] == [None] * len(prompts)
    return list(results.values())


def next_logits(model, result):
    ids = torch.tensor([result.prompt_ids + result.generated_tokens[:-1]], device=model.device)
    return model(ids).logits[0, -NEW_TOKENS:].detach()


def assert_stocks(results, stock):
    for result in results:
        best = next_logits(stock.eval(), result).log_softmax(1).max(1)
        assert result.generated_tokens == best.indices.tolist()
        assert_same({"logprobs": torch.tensor(result.logprobs)}, {"logprobs": best.values.cpu()})


def skip_if_too_old(family):
    if family in LATENT and installed_release() < (5, 25):
        pytest.skip("this transformers has no cache for latents")


@pytest.mark.parametrize(
    ("family", "page_size", "in_place"),
    [
        ("llama", 16, True), ("llama", 64, True), ("llama", 12, False), ("gpt_oss", 16, True), ("gemma2", 32, True),
        ("mistral", 4, False), ("deepseek_v3", 16, False),
    ],
)  # fmt: skip
def test_tokens_are_stocks(family, page_size, in_place):
    skip_if_too_old(family)
    stock, patched = pair(family)
    with watched_operators() as calls:
        assert_stocks(served(patched, random_prompts(), page_size), stock)
    assert any(name == "paged_attention" for name, _ in calls) == in_place


@pytest.mark.parametrize("table", [None, 0, 2])
def test_full_layers_read_the_cache_in_place_and_share_prefixes(table):
    (stock, patched), prompts, steps = pair("llama"), random_prompts(), []
    patched.register_forward_pre_hook(lambda _, args, kwargs: steps.append(kwargs), with_kwargs=True)
    with watched_operators() as calls:
        assert_stocks(served(patched, prompts, max_blocks_per_request=table, max_requests_per_batch=2), stock)
    steps = [step for step in steps if "write_index" in step]
    assert sum(step["input_ids"].shape[1] for step in steps) == sum(map(len, prompts)) + 4 * (NEW_TOKENS - 1) - 32
    assert any(step["block_table"] is not None for step in steps) == (table != 0)
    assert all(step.get("attention_mask") is None for step in steps)
    assert all(len(problem.k) == len(problem.q) for name, problem in calls if name == "attention")


class NoWaiting(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        waits = {"item", "tolist", "nonzero", "cpu", "equal", "unique", "__bool__", "__int__", "__index__", "tensor"}
        assert function.__name__ not in waits
        return function(*args, **kwargs or {})


def unwatched(operator):
    """On a CPU an operator checks its offsets, and its reference reads them."""

    def call(*args, **kwargs):
        with torch._C.DisableTorchFunction():
            return operator(*args, **kwargs)

    return call


@pytest.mark.parametrize("family", ["llama", "gemma2", "deepseek_v3"])
def test_padded_steps_can_be_replayed(family, monkeypatch):
    """As in a CUDA graph, a step runs with the shapes and Python values of the first step that had its key."""
    skip_if_too_old(family)
    (stock, patched), replays = pair(family, first_k_dense_replace=2), []
    stock_init = model_runner.ModelRunner.__init__

    def init(runner, *args, **kwargs):
        stock_init(runner, *args, **kwargs)
        runner.pad_inputs = runner.inputs_and_outputs.use_cuda_graph_varlen = True
        runner.graphs = {}

    def compute_batch(runner, model, batch):
        io = runner.inputs_and_outputs
        replays.append(io._get_graph_key() in runner.graphs)
        batch = runner.graphs.setdefault(io._get_graph_key(), batch)
        with NoWaiting():
            runner._forward_process_and_sample(model, batch, *io.get_cb_kwargs())

    monkeypatch.setattr(model_runner.ModelRunner, "__init__", init)
    monkeypatch.setattr(model_runner.ModelRunner, "compute_batch", compute_batch)
    monkeypatch.setattr(model_runner.ModelRunner, "warmup", lambda *_: None)
    for module in (batching_step, batching_step.paged):
        monkeypatch.setattr(module, "attention", unwatched(module.attention))
    assert_stocks(served(patched, random_prompts(), q_padding_interval_size=8, kv_padding_interval_size=64), stock)
    assert any(replays)


def test_batch_invariant_logprobs_are_those_of_training():
    model = longspan.patch(stock_model("gemma2"), batch_invariant=True)
    forward = model.forward

    def rounded(self, *args, **kwargs):  # the manager has a thread of its own, which a mode does not reach
        with RoundedOnce():
            return forward(*args, **kwargs)

    with invariant_layers():
        model.forward = types.MethodType(rounded, model)
        results = served(model, random_prompts()[1:])
        del model.forward
        logits = [next_logits(model.train(), result) for result in results]
    for result, own in zip(results, logits, strict=True):
        assert result.logprobs == own.softmax(1).amax(1).log().tolist()


def test_a_loaded_model_serves_through_a_kept_manager_and_then_trains(tmp_path):
    stock, ids = stock_model("qwen2"), random_ids("cpu")
    stock.save_pretrained(tmp_path)
    longspan.register()
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="longspan")
    settings = transformers.ContinuousBatchingConfig(**SMALL)
    for prompt in ids.tolist():
        with model.continuous_batching_context_manager(
            continuous_batching_config=settings, persistent_manager=True
        ) as manager:
            manager.add_request(prompt, max_new_tokens=NEW_TOKENS)
            assert_stocks([manager.get_result(timeout=60)], stock)
    model.destroy_cached_continuous_batching_manager()

    with watched_operators() as calls:
        assert torch.equal(*(x.generate(ids, max_new_tokens=3, do_sample=False) for x in (model, stock)))
    assert calls
    assert_same(*(with_gradients(x, x.train()(ids).logits) for x in (model, stock)))
    assert_stocks(served(copy.deepcopy(stock), ids.tolist()), stock)  # other models keep transformers' attention


def test_what_cannot_be_served_is_refused():
    def refused(family, error, message):
        if installed_release() >= FAMILIES[family].oldest:
            with pytest.raises(error, match=message):
                served(longspan.patch(stock_model(family)), [[1, 2]])

    for family in ("glm_moe_dsa", "deepseek_v4", "qwen4"):
        refused(family, ValueError, "no place for an indexer's keys")
    refused("mimo_v2_flash", ValueError, "keys and values of one size")
    if installed_release() < (5, 25):
        refused("deepseek_v3", RuntimeError, "needs transformers 5.25")
    model = pair("llama")[1]
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="needs attn_implementation='longspan', got 'sdpa'"):
        served(model, [[1, 2]])


def test_a_window_that_only_the_cache_has_fails_the_request():
    model, settings = pair("llama", sliding_window=6)[1], transformers.ContinuousBatchingConfig(**SMALL)
    with model.continuous_batching_context_manager(continuous_batching_config=settings) as manager:
        manager.add_request([1, 2], max_new_tokens=1)
        assert "keeps 6 tokens for layer 0, which attends to more" in manager.get_result(timeout=60).error


@pytest.mark.skipif(PAGE_SIZE != "page_size", reason="only newer releases than this are ever tried")
def test_an_untested_release_is_tried_first(monkeypatch):
    (stock, patched), find_places = pair("llama"), batching_step._find_places
    monkeypatch.setattr(batching, "NEWEST_TESTED", (5, 0))
    releases.verify_batching.cache_clear()
    with monkeypatch.context() as patches, pytest.raises(RuntimeError, match="they differ in their tokens"):
        patches.setattr(batching_step, "_find_places", lambda *x: (y := find_places(*x))._replace(table=y.table * 0))
        served(patched, [[1, 2]])
    assert_stocks(served(patched, [[1, 2]]), stock)


@pytest.mark.gpu
@pytest.mark.parametrize("family", DENSE)
@pytest.mark.parametrize("graphs", [False, True])
def test_every_dense_family_on_the_kernels(family, graphs):
    skip_if_too_old(family)
    stock, patched = pair(family, "cuda")
    patched.set_experts_implementation("batched_mm")  # the others wait for the GPU in float32
    changes = {"use_cuda_graph": True, "q_padding_interval_size": 8, "use_async_batching": True} if graphs else {}
    assert_stocks(served(patched, random_prompts(), **changes), stock)
