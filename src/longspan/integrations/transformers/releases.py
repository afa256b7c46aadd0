"""Which releases of transformers a family runs on. A release newer than the tested ones is tried out first."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from longspan.integrations.transformers.families import FAMILIES, NEWEST_TESTED, TINY, Options, installed_release
from longspan.integrations.transformers.install import patch_model

TOLERANCE = 1e-3  # of a tensor's largest magnitude


def check_release(model_type: str) -> None:
    version, oldest = transformers.__version__, FAMILIES[model_type].oldest
    release = installed_release()
    if release < oldest:
        needed = "{}.{}".format(*oldest)
        raise RuntimeError(
            f"longspan.patch needs transformers {needed} or newer for {model_type}, found {version}; "
            f'install it with `pip install "transformers>={needed}"`'
        )
    if release[:2] > NEWEST_TESTED:
        _verify(model_type, version)


def tiny_config(model_type: str, **changes: Any) -> Any:
    """In a multimodal family, `changes` go to the text model."""
    family = FAMILIES[model_type]
    settings = {**TINY, **family.tiny, **changes}
    settings = settings if family.towers is None else {**family.towers, "text_config": settings}
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))


def language_model_class(model_type: str) -> Any:
    multimodal = FAMILIES[model_type].towers is not None
    return transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM


@functools.cache
def _verify(model_type: str, version: str) -> None:
    """Raise unless a tiny patched model matches the stock one."""
    with _on_trial(f"on transformers {version}, a tiny patched {model_type} model"):
        _compare_with_stock(model_type)


@functools.cache
def verify_batching() -> None:
    """Raise unless continuous batching gives stock's tokens, on pages and on a ring, with prompts cut into chunks."""
    with _on_trial(f"in the continuous batching of transformers {transformers.__version__}, a tiny patched model"):
        for model_type in ("llama", "qwen2"):
            stock, ids = _tiny_stock(model_type)
            patched = copy.deepcopy(stock)
            patch_model(patched, Options())
            patched.longspan_on_trial = True
            settings = transformers.ContinuousBatchingConfig(
                page_size=16, num_blocks=16, max_batch_tokens=20, use_cuda_graph=False
            )
            found = patched.generate_batch(ids.tolist(), continuous_batching_config=settings, max_new_tokens=10)
            expected = stock.eval().generate(ids, max_new_tokens=10, do_sample=False)[:, ids.shape[1] :]
            if [result.generated_tokens for result in found.values()] != expected.tolist():
                raise ValueError("they differ in their tokens")


@contextlib.contextmanager
def _on_trial(subject: str) -> Iterator[None]:
    """A trial may run in the middle of loading a model, so it has its own device and modes."""
    try:
        with (
            torch.device("cpu"),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            yield
    except Exception as error:
        tested = "{}.{}".format(*NEWEST_TESTED)
        raise RuntimeError(
            f"{subject} does not compute what stock does: {error}\n"
            f'Upgrade longspan, or install the newest tested release with `pip install "transformers=={tested}.*"`'
        ) from error


def _tiny_stock(model_type: str) -> tuple[Any, Tensor]:
    """A model and two rows of ids. The caller's seed is left alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        stock = language_model_class(model_type).from_config(
            tiny_config(model_type), attn_implementation="eager", dtype=torch.float32
        )
        # Inside `from_pretrained`, new weights are left uninitialised.
        weights = {name: x for name, x in stock.state_dict().items() if x.is_floating_point()}
        weights = {name: 0.3 * torch.randn(x.shape, dtype=x.dtype) for name, x in weights.items()}
        stock.load_state_dict(weights, strict=False, assign=True)
        return stock, torch.randperm(stock.config.get_text_config().vocab_size)[:48].view(2, 24)


def _compare_with_stock(model_type: str) -> None:
    stock, ids = _tiny_stock(model_type)
    patched = copy.deepcopy(stock)
    patch_model(patched, Options(fused_loss=True))
    actual = _run_trials(patched, ids)
    for name, expected in _run_trials(stock, ids).items():
        if not (actual[name] - expected).abs().max() <= TOLERANCE * expected.abs().max():
            raise ValueError(f"they differ in {name}")


def _run_trials(model: Any, ids: Tensor) -> dict[str, Tensor]:
    """A forward pass, a training step and `generate`, on padded rows that are longer than any window or top-k."""
    mask = torch.ones_like(ids)
    mask[1, :7] = 0
    results = {"the logits": model(ids, attention_mask=mask).logits[mask.bool()]}
    results["the loss"] = model(ids, attention_mask=mask, labels=ids.where(mask.cumsum(1) > 1, -100)).loss
    results["the loss"].backward()
    results |= {f"the gradient of {name}": x.grad for name, x in model.named_parameters() if x.grad is not None}
    steps = model.eval().generate(
        ids, attention_mask=mask, max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    return {name: x.detach() for name, x in results.items()} | {"the logits of generate": torch.stack(steps.logits)}
