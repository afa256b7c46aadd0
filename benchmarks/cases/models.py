"""One training step of a reduced model on a single document: forward, backward and AdamW, in bf16, checkpointed."""

import copy
import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import longspan
from benchmarks.trial import OURS, Trial

CHECKED_TOKENS = 4096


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
    try:
        step()
    except torch.OutOfMemoryError:
        return False
    return True


def _active_parameters(model: Any) -> float:
    share = model.config.num_experts_per_tok / model.config.num_local_experts
    return sum(x.numel() * (share if ".experts." in name else 1) for name, x in model.named_parameters())


def trials(tokens: int, build: Callable[[], Any], stock: tuple[str, ...], loss: bool = False) -> Iterator[Trial]:
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")  # or fragments would stop stock sooner
    model = build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)  # all of the work, and no drift
    ids = torch.randint(256, (1, tokens), device="cuda")
    with torch.no_grad():
        expected = _sharing_weights(model)(ids[:, :CHECKED_TOKENS]).logits[0].float()

    def step_of(twin: Any) -> Callable[[], Tensor]:
        return partial(_step, twin, optimizer, ids)

    steps = {OURS: step_of(longspan.patch(_sharing_weights(model)))}
    if loss:
        steps[f"{OURS} (with indexer loss)"] = step_of(longspan.patch(_sharing_weights(model), indexer_loss_weight=1.0))
    [*steps.values()][-1]()  # compiles every kernel, and makes the optimizer's state
    notes = [f"weights and optimizer: {torch.cuda.memory_allocated() / 2**20:,.0f} MiB"]
    for attention in stock:
        if _fits(step := step_of(_sharing_weights(model, attention))):
            steps[f"stock {attention}"] = step
        else:
            notes.append(f"stock {attention} runs out of memory")
            optimizer.zero_grad()
            gc.collect()

    def check(name: str, logits: Tensor) -> None:
        """The first tokens against stock eager. In a few rows a rounding picks another expert, hence the median."""
        error = ((logits[0, : len(expected)] - expected).norm(dim=-1) / expected.norm(dim=-1)).median()
        if not (error < 0.05 and logits.isfinite().all() and all(x.isfinite().all() for x in model.parameters())):
            raise AssertionError(f"{name} is wrong: its logits are off by {error:.3g}, or not finite")

    flops, clock = 6 * _active_parameters(model) * tokens, "once" if tokens > 32_768 else "events"
    yield Trial("training step", steps, check, flops, clock=clock, note="; ".join(notes))


def _glm(thousands: int) -> tuple[int, Callable[[int], Iterator[Trial]]]:
    stock = ("sdpa", "eager") if thousands <= 8 else ("sdpa",) if thousands <= 16 else ()
    return 1024 * thousands, partial(trials, build=reduced_glm, stock=stock, loss=thousands in (16, 128))


CASES = {
    **{f"glm-{thousands}K": _glm(thousands) for thousands in (4, 8, 11, 12, 13, 16, 32, 64, 128)},
    "gpt-oss-8K": (8192, partial(trials, build=reduced_gpt_oss, stock=("eager",))),
}
