"""The kernel that writes to a paged cache, and the op that runs it."""

from typing import NamedTuple

import torch
from torch import Tensor

from longspan.core import pages
from longspan.core.kernels import Kernel, Table
from longspan.core.offsets import upload
from longspan.core.operator import Operator
from longspan.core.tape import one_step, share_memory
from longspan.device.obstacles import triton_obstacle
from longspan.ops.pages import reference
from longspan.ops.quantize.api import quantize_fp8


class Problem(NamedTuple):
    cache: Tensor  # [pages, P, D], or quantised index keys or latents
    rows: Tensor  # [T, D]
    slots: Tensor  # [T]. They may be on the CPU until a backend runs
    rotate: bool
    backend: str | None

    @property
    def device(self) -> torch.device:
        return self.rows.device


def _limits(problem: Problem) -> str | None:
    rows = problem.rows
    return triton_obstacle(rows) or triton_obstacle(
        rows, dtype=pages.FP8 if pages.is_quantised(problem.cache) else None
    )


FORWARD = Table("paged.write", __package__, Kernel("triton_write", "triton", (_limits,)))


def _parts(problem: Problem, cache: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Pairs of a view `[pages, P, width]` of the cache, and the rows `[T, width]` for it. Codes go as bytes."""
    rows, backend = problem.rows, problem.backend
    if not pages.is_quantised(cache):
        return [(cache, rows)]
    if cache.shape[2] == pages.INDEX_BYTES:
        code_pages, scale_pages = pages.index_parts(cache)
        codes, scales = quantize_fp8(rows, rotate=problem.rotate, backend=backend)
        others = [(scale_pages[..., None], scales[:, None])]
    else:
        code_pages, scale_pages, tail_pages = pages.latent_parts(cache)
        runs = rows[:, : pages.CODES].unflatten(1, (-1, pages.SCALED))
        codes, scales = quantize_fp8(runs, rotate=False, backend=backend)
        others = [(scale_pages, scales), (tail_pages, rows[:, pages.CODES :].to(tail_pages.dtype))]
    return [(code_pages.view(torch.uint8), codes.view(torch.uint8).flatten(1)), *others]


@one_step
def _mark_changed(cache: Tensor) -> Tensor:
    """Autograd cannot see a kernel's stores, and must refuse a backward that saved the old values."""
    torch.autograd.graph.increment_version(cache)
    return cache


def _write(problem: Problem) -> None:
    kernel, cache = FORWARD.module_for(problem), problem.cache
    if kernel is reference:  # so that a fall-back warns once, and not again for the quantiser
        problem = problem._replace(backend="reference")
    if cache.numel() and problem.rows.numel():
        if share_memory(cache, problem.rows):  # a kernel could overwrite a row before it has read it
            problem = problem._replace(rows=problem.rows.clone())
        if pages.is_quantised(cache):
            cache = pages.with_whole_words(cache, dense_pages=cache.shape[2] == pages.INDEX_BYTES)
        kernel.write(_parts(problem, cache), upload(problem.slots, problem.device))
        if cache is not problem.cache:
            problem.cache.copy_(cache)
        _mark_changed(problem.cache)


write = Operator("paged_write", _write, lambda problem: None, FORWARD, writes=("cache",))
