"""What the selector's scoring and choosing kernels share: their workspace, and finding a row's keys.

A *row* is one query. A launch covers a *chunk* of rows and a *panel* of consecutive keys. A *group* is GROUP
consecutive keys, for which the scoring kernels also store the best score.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from longspan.ops.select import configs
from longspan.ops.select.problem import Problem

GROUP = tl.constexpr(configs.GROUP)
WORDS = tl.constexpr(32)  # sizes in the workspace are passed in this unit, so that the compiler knows their alignment
# These change from launch to launch, and must not select a compiled variant.
COUNTS = ["first", "rows", "panel_start", "panel_step", "row_step", "keys", "topk", "splits", "score_all"]


class Ranges(NamedTuple):
    """Each row's keys, as the caller gave them."""

    starts: tl.tensor
    ends: tl.tensor
    start_stride: tl.tensor
    end_stride: tl.tensor


class Chunk(NamedTuple):
    """What a launch covers. Kernels take its fields one by one: `do_not_specialize` does not reach into a tuple."""

    workspace: tl.tensor
    row_step: tl.tensor  # the length of a row of the workspace, in WORDS
    panel_step: tl.tensor  # the panel's key count, in WORDS
    panel_start: tl.tensor  # its first key
    first: tl.tensor  # the chunk's first row
    ranges: Ranges
    keys: tl.tensor  # in all panels
    topk: tl.tensor


class Workspace(NamedTuple):
    """A row of 4-byte words for each row of a chunk. It has up to three parts:

    1. The panel's scores.
    2. Its groups' maxima, if the panel is long. If there are several panels, its winners then replace them.
    3. If there are several panels, the scores of the winners so far.
    """

    words: Tensor  # float32 [rows, words]
    panel: int  # keys
    width: int  # slots of a list of winners
    score_all: bool  # score even the rows that are short enough to keep every key

    def chunk(self, problem: Problem, first: int, panel_start: int) -> Chunk:
        ranges = Ranges(problem.starts, problem.ends, problem.starts.stride(0), problem.ends.stride(0))
        row_step, panel_step = self.words.stride(0) // WORDS.value, self.panel // WORDS.value
        return Chunk(self.words, row_step, panel_step, panel_start, first, ranges, problem.k.shape[0], problem.topk)


@triton.jit
def workspace_row(chunk: Chunk, local: tl.tensor) -> tl.tensor:
    """The address of the chunk's local-th row."""
    return chunk.workspace + local.to(tl.int64) * chunk.row_step * WORDS


@triton.jit
def row_range(chunk: Chunk, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The row's keys `start..end`, clamped to those that exist."""
    ranges, row = chunk.ranges, row.to(tl.int64)
    start = tl.minimum(tl.maximum(tl.load(ranges.starts + row * ranges.start_stride), 0), chunk.keys).to(tl.int32)
    end = tl.minimum(tl.maximum(tl.load(ranges.ends + row * ranges.end_stride), 0), chunk.keys).to(tl.int32)
    return start, tl.maximum(start, end)


@triton.jit
def within_panel(chunk: Chunk, key: tl.tensor) -> tl.tensor:
    """The key's place in the panel, clamped to its ends."""
    return tl.minimum(tl.maximum(key - chunk.panel_start, 0), chunk.panel_step * WORDS)


@triton.jit
def needs_groups(low: tl.tensor, high: tl.tensor, LIST: tl.constexpr) -> tl.tensor:
    """Whether keys `low..high` are more than a choosing program can hold at once."""
    return high - low // GROUP * GROUP > GROUP * LIST


@triton.jit
def mark_absent(values: tl.tensor, present: tl.tensor) -> tl.tensor:
    """NaN stands for a candidate that is not there. It fails every comparison, so it never wins."""
    return tl.where(present, values, float("nan"))
