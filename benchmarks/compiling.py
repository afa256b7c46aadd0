"""Filling Triton's and torch.compile's caches from several processes, before anything is timed."""

import time
from concurrent.futures import as_completed

import torch

from benchmarks import headline, peers, worker
from benchmarks.cases import OPERATORS, models
from benchmarks.trial import BASELINES, OURS

# The cases that bring a kernel of their own, slowest to compile first, and the fewest tokens that reach it.
# None keeps the case's own count: torch.compile builds for one shape.
REHEARSED = {
    ("models", "glm-128K"): 6144,
    ("models", "qwen4-128K"): 4096,
    ("models", "deepseek-v4-128K"): 4096,
    ("models", "gpt-oss-8K"): None,
    ("models", "llama-16K"): 2048,
    ("sparse_mla", "16K"): 8192,
    ("attention", "24x128-full"): None,
    ("attention", "24x128-softcap"): None,
    ("attention", "3x128-two-packed"): None,
    ("attention", "64over8x64-causal"): None,
    ("attention", "64over8x64-window"): None,
    ("attention", "64over8x64-documents"): None,
    ("attention", "4over1x128-refiner-tenth"): None,
    **{("attention", f"16x{dims}-causal"): None for dims in ("192to128", 256, 96, 72)},
    **{("attention", case): None for case in ("8x128-float32", "32over1x128-causal", "16x128-packed-32")},
    ("select_topk", "128K"): 65_536,
    ("sparse_mla", "last-4096-of-128K"): None,
    ("sparse_attention", "16K"): 4096,
    ("sparse_attention", "last-4096-of-128K-single-keys"): 4096,
    ("indexer_loss", "sparse-16K"): 4096,
    ("indexer_loss", "dense-16K"): 4096,
    ("parallel", "sparse-1M-64-ranks"): 262_144,
    ("parallel", "dense-1M-8-ranks"): 16_384,
    ("parallel", "dense-1M-64-ranks"): 16_384,
    **{("sparse_mla", f"16K-{kind}"): 4096 for kind in ("8-heads", "16-heads", "32-heads", "128-heads", "dim-512")},
    **{("select_topk", case): None for case in ("16K", "last-4096-of-1M", "1-query-128K", "64-queries-128K")},
    **{("select_topk", case): None for case in ("16K-hostile", "1-query-128K-hostile")},
    **{("select_topk", f"decoding-{kind}"): None for kind in ("4K", "32K", "ragged")},
    **{("eager", case): None for case in OPERATORS["eager"]},
    ("select_topk", "64K-64-heads"): 32_768,
    ("sparse_mla", "1-query-128K"): None,
    ("attention", "3x128-16K"): None,
    ("attention", "64over8x64-decoding"): None,
    **{("decoding", case): None for case in OPERATORS["decoding"]},
    **{("serving", case): None for case in OPERATORS["serving"]},
    **{("swiglu", case): None for case in OPERATORS["swiglu"]},
}


def _call_each(operator: str, case: str, settings: worker.Settings) -> None:
    default_tokens, trials = OPERATORS[operator][case]
    tokens = REHEARSED[operator, case] or settings.tokens or default_tokens
    if operator == "models":
        models.rehearse(tokens, settings.alone, **trials.keywords)
        return
    for trial in trials(tokens):
        for name, run in trial.contenders.items():
            uncached = name in BASELINES or peers.library_of(name) in peers.DISTRIBUTIONS  # these leave nothing on disk
            if name == OURS or not (settings.alone or uncached):
                run()
        if settings.headline_only and trial.step == headline.STEPS[operator, case][-1]:
            break


def _rehearse(operator: str, case: str, settings: worker.Settings) -> str:
    start, verdict = time.perf_counter(), "compiled"
    try:
        _call_each(operator, case, settings)
        torch.cuda.synchronize()
    except Exception as error:
        verdict = f"not all compiled ({type(error).__name__}: {str(error)[:100]})"
    worker.release_memory()
    return f"{operator} {case}: {verdict} in {time.perf_counter() - start:.0f} s"


def compile_all(cases: list[tuple[str, str]], settings: worker.Settings, processes: int) -> None:
    """Whatever this misses is compiled by its own case, so a failure here is only reported."""
    with worker.start(processes) as pool:
        for job in as_completed([pool.submit(_rehearse, *key, settings) for key in REHEARSED if key in cases]):
            print(job.exception() or job.result(), flush=True)
