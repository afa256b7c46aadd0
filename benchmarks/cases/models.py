"""One training step of a reduced model on a single document: forward, backward and AdamW, in bf16, checkpointed."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import longspan
from benchmarks.trial import OURS, Trial

CHECKED_TOKENS = 4096
STOCK_LENGTH_STEP = 1024
LONGEST_STOCK_GLM = 11_264


def reduced_glm() -> Any:
    from examples import train_glm

    return train_glm.reduced_glm("cuda")


def reduced_gpt_oss() -> Any:
    """GPT-OSS's own widths, window and four experts a token, in four layers of 8 experts over bytes."""
    import transformers

    config = transformers.GptOssConfig(vocab_size=256, num_hidden_layers=4, num_local_experts=8, use_cache=False)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.activation_checkpointing_enable()
    return model


def _sharing_weights(model: Any, attention: str = "eager") -> Any:
    """So that every contender has as much free memory as it would have alone."""
    twin = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    twin.set_attn_implementation(attention)
    return twin


def _step(model: Any, optimizer: torch.optim.Optimizer, ids: Tensor) -> Tensor:
    output = model(ids, labels=ids)
    output.loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return output.logits.detach()


def _fits(step: Callable[[], Tensor]) -> bool:
    torch.cuda.empty_cache()
    try:
        step()
    except torch.OutOfMemoryError:
        return False
    return True


def _active_parameters(model: Any) -> float:
    share = model.config.num_experts_per_tok / model.config.num_local_experts
    return sum(x.numel() * (share if ".experts." in name else 1) for name, x in model.named_parameters())


def trials(tokens: int, build: Callable[[], Any], stock: tuple[str, ...]) -> Iterator[Trial]:
    model = build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)  # all of the work, and no drift
    ids = torch.randint(256, (1, tokens + STOCK_LENGTH_STEP), device="cuda")
    models = {OURS: longspan.patch(_sharing_weights(model))}
    if build is reduced_glm:
        models[f"{OURS} (with indexer loss)"] = longspan.patch(_sharing_weights(model), indexer_loss_weight=1.0)
    models |= {f"stock {attention}": _sharing_weights(model, attention) for attention in stock}
    steps = {name: partial(_step, each, optimizer, ids[:, :tokens]) for name, each in models.items()}
    for name in steps:
        if name.startswith(OURS):
            steps[name]()  # compiles, and makes the optimizer's state
    with torch.no_grad():
        expected = _sharing_weights(model)(ids[:, : min(tokens, CHECKED_TOKENS)]).logits[0].float()

    def check(name: str, logits: Tensor) -> None:
        """The first tokens against stock eager. In a few rows a rounding picks another expert, hence the median."""
        error = ((logits[0, : len(expected)] - expected).norm(dim=-1) / expected.norm(dim=-1)).median()
        if not (error < 0.05 and logits.isfinite().all() and all(x.isfinite().all() for x in model.parameters())):
            raise AssertionError(f"{name} is wrong: its logits are off by {error:.3g}, or not finite")

    note = f"weights and optimizer: {torch.cuda.memory_allocated() / 2**20:,.0f} MiB"
    if build is reduced_glm and tokens == LONGEST_STOCK_GLM:
        fits = _fits(partial(_step, models["stock sdpa"], optimizer, ids))
        note += f"; stock {'still fits' if fits else 'runs out of memory'} at {ids.shape[1]:,} tokens"
        optimizer.zero_grad()
    torch.cuda.empty_cache()
    clock = "once" if tokens > 32_768 else "events"
    yield Trial("training step", steps, check, 6 * _active_parameters(model) * tokens, clock=clock, note=note)


def _glm(tokens: int, *stock: str) -> tuple[str, tuple[int, Callable[[int], Iterator[Trial]]]]:
    return f"glm-{tokens // 1024}K", (tokens, partial(trials, build=reduced_glm, stock=stock))


CASES = dict(
    [
        _glm(4096, "sdpa", "eager"),
        _glm(8192, "sdpa"),
        _glm(LONGEST_STOCK_GLM, "sdpa"),
        *map(_glm, (16_384, 32_768, 65_536, 131_072)),
        ("gpt-oss-8K", (8192, partial(trials, build=reduced_gpt_oss, stock=("eager",)))),
    ]
)
