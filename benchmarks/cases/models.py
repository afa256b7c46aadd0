"""Reduced models in bf16: one checkpointed training step (forward, backward and AdamW), and `generate`."""

import contextlib
import copy
import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

import longspan
from benchmarks.trial import OURS, Trial

CHECKED_TOKENS, NEW_TOKENS, SHORT_DOCUMENT = 4096, 32, 2048
BYTES, GLM_VOCABULARY = 256, 154_880
DEEPSEEK_V4_VOCABULARY = 129_280
QWEN4_VOCABULARY = 248_320


def reduced_glm(vocabulary: int) -> Any:
    from examples import train_glm

    return train_glm.reduced_glm("cuda", vocabulary=vocabulary)


def _from_config(model_type: str, **sizes: Any) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(model_type, use_cache=False, **sizes)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.activation_checkpointing_enable()
    return model


def reduced_gpt_oss(vocabulary: int) -> Any:
    """GPT-OSS's own widths, window and four experts a token, in four layers of 8 experts."""
    return _from_config("gpt_oss", vocab_size=vocabulary, num_hidden_layers=4, num_local_experts=8)


def reduced_qwen4(vocabulary: int) -> Any:
    """Qwen4's own widths and indexer, in one layer of each type."""
    kinds = ["linear_attention", "indexed_attention"]
    return _from_config("qwen4_text", vocab_size=vocabulary, num_hidden_layers=2, layer_types=kinds)


def reduced_llama(vocabulary: int) -> Any:
    """Eight layers that are 4,096 wide, with 32 heads over 8 key heads of 128."""
    sizes = {"num_key_value_heads": 8, "intermediate_size": 14_336, "max_position_embeddings": 131_072}
    return _from_config("llama", vocab_size=vocabulary, num_hidden_layers=8, **sizes)


def reduced_deepseek_v4(vocabulary: int) -> Any:
    """DeepSeek-V4-Flash's own widths, indexer and six experts a token, in one layer of each type with 8 experts."""
    kinds = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
    layers = {"num_hidden_layers": 3, "layer_types": kinds, "mlp_layer_types": ["hash_moe", "moe", "moe"]}
    model = _from_config("deepseek_v4", vocab_size=vocabulary, n_routed_experts=8, **layers)
    routes = model.model.layers[0].mlp.gate.tid2eid  # a checkpoint brings this table; a new model's is all zeros
    routes.copy_(torch.rand(vocabulary, 8, device=routes.device).argsort(1)[:, : routes.shape[1]])
    return model


class Recipe(NamedTuple):
    build: Callable[[int], Any]
    vocabulary: int = BYTES
    fused_loss: bool = False
    tolerance: float = 0.05  # of the logits. Rounding errors add up with the layers


def _sharing_weights(model: Any, attention: str = "eager") -> Any:
    """So that every contender has as much free memory as it would have alone."""
    twin = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    twin.set_attn_implementation(attention)
    return twin


def _patched(model: Any, recipe: Recipe, **options: Any) -> Any:
    return longspan.patch(_sharing_weights(model), fused_loss=recipe.fused_loss, **options)


def _ids(model: Any, tokens: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (1, tokens), device="cuda")


def _losses(model: Any, ids: Tensor, **marks: Tensor) -> tuple[Tensor, Tensor]:
    """The whole loss, and its language part. The logits are let go, as a trainer would."""
    output = model(ids, labels=ids, **marks)
    indexer = getattr(output, "aux_loss", None)
    return output.loss, output.loss.detach() - (0 if indexer is None else indexer.detach())


def _step(model: Any, optimizer: torch.optim.Optimizer, ids: Tensor, **marks: Tensor) -> Tensor:
    try:
        loss, language = _losses(model, ids, **marks)
        loss.backward()
        optimizer.step()
    finally:  # running out of memory must leave no gradient behind
        optimizer.zero_grad()
    return language


@torch.no_grad()
def _short_calls(model: Any, ids: Tensor) -> tuple[Tensor, float]:
    """Some rows of the logits, and the loss."""
    return model(ids).logits[0, ::8].float(), float(_losses(model, ids)[1])


def _checked_loss(model: Any, patched: Any, tolerance: float) -> float:
    """Stock eager's loss on a short text, once the patched model agrees with it."""
    ids = _ids(model, CHECKED_TOKENS)
    expected, expected_loss = _short_calls(_sharing_weights(model), ids)
    with mock.patch("longspan.integrations.transformers.dsa.OPENING", 0):  # or GLM would not reach its sparse kernels
        gathered = _short_calls(patched, ids)
    for logits, loss in (gathered, _short_calls(patched, ids)):
        # In a few rows a rounding picks another expert, hence the median.
        error = ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median()
        if not (error < tolerance and abs(loss / expected_loss - 1) < 0.005):
            raise AssertionError(f"{OURS} is wrong: logits off by {error:.3g}, a loss of {loss} for {expected_loss}")
    return expected_loss


class _Built(NamedTuple):
    model: Any
    patched: Any
    optimizer: torch.optim.Optimizer
    short_loss: float


_held: dict[Recipe, _Built] = {}  # one model at most, which serves each of its lengths


def _let_go() -> None:
    _held.clear()
    gc.collect()
    torch.cuda.empty_cache()


def _built(recipe: Recipe) -> _Built:
    if recipe not in _held:
        _let_go()
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")  # or fragments would stop stock sooner
        model = recipe.build(recipe.vocabulary)
        patched = _patched(model, recipe)
        short_loss = _checked_loss(model, patched, recipe.tolerance)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)  # all of the work, and no drift
        _step(patched, optimizer, _ids(model, CHECKED_TOKENS))  # makes the optimizer's state
        _held[recipe] = _Built(model, patched, optimizer, short_loss)
    return _held[recipe]


def _active_parameters(model: Any) -> float:
    """Those that multiply a token: not the embedding table, and only the chosen experts."""
    config = model.config
    return sum(
        x.numel() * (config.num_experts_per_tok / config.num_local_experts if ".experts." in name else 1)
        for name, x in model.named_parameters()
        if x is not model.get_input_embeddings().weight
    )


def _step_trial(step: str, built: _Built, twins: dict[str, Any], ids: Tensor, ranks: int = 1, **marks: Tensor) -> Trial:
    (model, _, optimizer, short_loss), tokens, losses = built, ids.numel() // ranks, []

    def check(name: str, loss: Tensor) -> None:
        """Contenders agree on the loss, which on random ids is the short text's but for sampling noise."""
        if not all(x.isfinite().all() for x in model.parameters()):
            _held.clear()
            raise AssertionError(f"{name} is wrong: its gradients are not finite")
        losses.append(float(loss))
        noise = 0.03 * short_loss + 8 / tokens**0.5
        if not (abs(losses[-1] - short_loss) < noise and abs(losses[-1] / losses[0] - 1) < 0.005):
            raise AssertionError(f"{name} is wrong: the losses are {losses}, and {short_loss} on a short text")

    steps = {name: partial(_step, twin, optimizer, ids, **marks) for name, twin in twins.items()}
    resident = torch.cuda.memory_allocated() / 2**20
    facts = {"vocabulary": model.config.vocab_size, "resident_mib": resident}
    flops, note = 6 * _active_parameters(model) * tokens, f"weights and optimizer: {resident:,.0f} MiB"
    return Trial(step, steps, check, flops, clock="once" if tokens > 32_768 else "events", note=note, facts=facts)


def trials(tokens: int, recipe: Recipe, stock: tuple[str, ...] = (), indexer_loss: bool = False) -> Iterator[Trial]:
    model, patched, optimizer, _ = built = _built(recipe)
    ids = _ids(model, tokens)
    if tokens > 32_768:
        _step(patched, optimizer, ids)  # compiles, and lets the allocator grow
    twins = {OURS: patched} | {f"stock {each}": _sharing_weights(model, each) for each in stock}
    yield _step_trial("training step", built, twins, ids)
    if indexer_loss:
        with_loss = _patched(model, recipe, indexer_loss_weight=1.0)
        _step(with_loss, optimizer, ids[:, : -(-tokens // 2)])  # compiles, and makes the indexers' optimizer state
        yield _step_trial("with the indexer loss", built, {OURS: with_loss}, ids)


def _last_attention(model: Any, ids: Tensor) -> Callable[[], Tensor]:
    """The last layer's attention module, forward and backward, on what a call of the model gives it."""
    attention, calls = model.model.layers[-1].self_attn, []
    hook = attention.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    with hook, torch.no_grad():
        model.model(ids)
    (((hidden, *args), kwargs),) = calls
    trained = [hidden.requires_grad_(), *attention.parameters()]

    def run() -> Tensor:
        out = attention(hidden, *args, **kwargs)[0]
        torch.autograd.grad(out, trained, out.detach(), allow_unused=True)
        return out.detach()

    return run


def hybrid_trials(tokens: int, recipe: Recipe, stock: tuple[str, ...] = (), **options: bool) -> Iterator[Trial]:
    """A step, and the attention layer's own part of it, for a model whose other layers may set the pace."""
    yield from trials(tokens, recipe, stock, **options)
    if not stock:
        return
    model, patched, _, _ = _built(recipe)
    twins, ids = (
        {OURS: patched} | {f"stock {each}": _sharing_weights(model, each) for each in stock},
        _ids(model, tokens),
    )
    runs = {name: _last_attention(twin, ids) for name, twin in twins.items()}
    expected = runs[f"stock {stock[0]}"]().float()

    def check(name: str, out: Tensor) -> None:
        """In a few rows a rounding chooses another key, hence the median."""
        if not (error := ((out - expected).norm(dim=-1) / expected.norm(dim=-1)).median()) < recipe.tolerance:
            raise AssertionError(f"{name} is wrong: the layer's output is off by {error:.3g}")

    weights = sum(x.numel() for x in model.model.layers[-1].self_attn.parameters())
    yield Trial("the attention layer, forward and backward", runs, check, 6 * weights * tokens)


def varied_trials(tokens: int, recipe: Recipe) -> Iterator[Trial]:
    """A step as it is, on short documents, in the dense stage, and with each layer compiled."""
    yield from trials(tokens, recipe)
    model, patched, optimizer, _ = built = _built(recipe)
    ids = _ids(model, tokens)
    positions = torch.arange(tokens, device=ids.device)[None] % SHORT_DOCUMENT
    yield _step_trial("in 2K documents", built, {OURS: patched}, ids, position_ids=positions)
    compiled = _patched(model, recipe)
    for layer in compiled.model.layers:
        layer.compile()
    yield _step_trial("with compiled layers", built, {OURS: compiled}, ids)
    dense = _patched(model, recipe, indexer_loss_weight=1.0, indexer_stage="dense")
    _step(dense, optimizer, ids)  # makes the indexers' optimizer state
    yield _step_trial("the dense stage, with its loss", built, {OURS: dense}, ids)


@contextlib.contextmanager
def _one_rank_of(ranks: int) -> Iterator[Any]:
    """A group whose other ranks are stood in for by copies of this one's data. Buffers are real; nothing is sent."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def all_gather(outputs: list[Tensor], own: Tensor, group: Any) -> None:
        for output in outputs:
            output.copy_(own)

    def reduce_scatter(own: Tensor, parts: list[Tensor], group: Any) -> None:
        own.zero_()
        for part in parts:
            own += part

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        with mock.patch.multiple(dist, all_gather=all_gather, reduce_scatter=reduce_scatter):
            yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


def share_trials(tokens: int, recipe: Recipe, ranks: int) -> Iterator[Trial]:
    """A projection for `context_group`: one rank's share of a step on one document, with unsharded weights."""
    model, _, optimizer, _ = built = _built(recipe)
    with _one_rank_of(ranks) as group:
        shared, ids = _patched(model, recipe, context_group=group), _ids(model, tokens)
        _step(shared, optimizer, ids)  # compiles, and lets the allocator grow
        yield _step_trial(f"one rank of {ranks}: a projection", built, {OURS: shared}, ids, ranks)


@torch.no_grad()
def _generator(model: Any, ids: Tensor, mask: Tensor) -> Callable[[], Any]:
    """Each call generates from the same filled cache, so the prompt's time is left out."""
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, :-1]
    cache = model(ids[:, :-1], mask[:, :-1], positions, use_cache=True, logits_to_keep=1).cache
    options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}

    def generate() -> Any:
        output = model.generate(
            ids, attention_mask=mask, cache=cache, use_cache=True, max_new_tokens=NEW_TOKENS, **options
        )
        cache.crop(-NEW_TOKENS)
        return output.sequences, torch.stack(output.logits, 1)

    return generate


def generation_trials(tokens: int, recipe: Recipe) -> Iterator[Trial]:
    """Greedy decoding after a prompt of `tokens`. The host sets its pace."""
    _let_go()
    model = recipe.build(recipe.vocabulary).eval()
    twins = {OURS: _patched(model, recipe), "stock sdpa": _sharing_weights(model, "sdpa")}

    @torch.no_grad()
    def check(name: str, result: tuple[Tensor, Tensor], padding: int) -> None:
        """The last row's logits are stock eager's on the same text."""
        text, logits = result[0][-1:, padding:-1], result[1][-1]
        expected = _sharing_weights(model)(text, logits_to_keep=NEW_TOKENS).logits[0].float()
        if not (error := ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median()) < recipe.tolerance:
            raise AssertionError(f"{name} is wrong: logits off by {error:.3g}")

    for step, paddings in (("one row", [0]), ("two rows, one padded", [0, tokens // 8])):
        ids = torch.cat([_ids(model, tokens) for _ in paddings])
        mask = torch.stack([torch.arange(tokens, device=ids.device) >= padding for padding in paddings]).long()
        runs = {name: _generator(twin, ids, mask) for name, twin in twins.items()}
        read = 2 * _active_parameters(model) * NEW_TOKENS
        yield Trial(f"{NEW_TOKENS} tokens, {step}", runs, partial(check, padding=paddings[-1]), read, "copy")


def rehearse(tokens: int, alone: bool, recipe: Recipe, stock: tuple[str, ...] = (), indexer_loss: bool = False) -> None:
    """Compile a case's kernels in little memory: over bytes, and with no optimizer."""
    model = recipe.build(BYTES)
    ids, twins = _ids(model, tokens), [_patched(model, recipe)]
    _short_calls(twins[0], ids[:, :CHECKED_TOKENS])
    if indexer_loss and not alone:
        twins.append(_patched(model, recipe, indexer_loss_weight=1.0))
    if "flex_attention" in stock and not alone:
        twins.append(_sharing_weights(model, "flex_attention"))
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda x: setattr(x, "grad", None))
    for twin in twins:
        _losses(twin, ids)[0].backward()


GLM, LLAMA = Recipe(reduced_glm, GLM_VOCABULARY, fused_loss=True), Recipe(reduced_llama, tolerance=0.1)


def _glm(thousands: int) -> tuple[int, Callable[[int], Iterator[Trial]]]:
    stock = ("sdpa", "eager") if thousands <= 8 else ("sdpa",) if thousands <= 16 else ()
    return 1024 * thousands, partial(trials, recipe=GLM, stock=stock, indexer_loss=thousands in (16, 128))


def _deepseek_v4(thousands: int) -> tuple[int, Callable[[int], Iterator[Trial]]]:
    """Stock has only eager attention for it."""
    recipe = Recipe(reduced_deepseek_v4, DEEPSEEK_V4_VOCABULARY, fused_loss=True)
    stock = ("eager",) if thousands <= 10 else ()
    return 1024 * thousands, partial(trials, recipe=recipe, stock=stock, indexer_loss=thousands == 128)


def _qwen4(thousands: int) -> tuple[int, Callable[[int], Iterator[Trial]]]:
    recipe, stock = Recipe(reduced_qwen4, QWEN4_VOCABULARY, fused_loss=True), ("sdpa",) if thousands <= 24 else ()
    return 1024 * thousands, partial(hybrid_trials, recipe=recipe, stock=stock, indexer_loss=thousands == 128)


CASES = {
    "gpt-oss-8K": (8192, partial(trials, recipe=Recipe(reduced_gpt_oss), stock=("flex_attention", "eager"))),
    "llama-16K": (16_384, partial(trials, recipe=LLAMA, stock=("sdpa",))),
    **{f"glm-{thousands}K": _glm(thousands) for thousands in (4, 8, 10, 11, 12, 13, 16, 32, 64, 128, 256)},
    "glm-1M-8-ranks": (2**20, partial(share_trials, recipe=GLM, ranks=8)),
    "glm-16K-bytes": (16_384, partial(varied_trials, recipe=Recipe(reduced_glm))),
    "glm-128K-bytes": (131_072, partial(trials, recipe=Recipe(reduced_glm))),
    **{f"deepseek-v4-{thousands}K": _deepseek_v4(thousands) for thousands in (4, 6, 8, 10, 32, 128)},
    **{f"qwen4-{thousands}K": _qwen4(thousands) for thousands in (8, 16, 20, 22, 24, 32, 128)},
    "llama-generate": (4096, partial(generation_trials, recipe=LLAMA)),
    "glm-generate": (4096, partial(generation_trials, recipe=Recipe(reduced_glm, tolerance=0.1))),
}
