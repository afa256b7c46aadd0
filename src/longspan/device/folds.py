"""Reducing the rows of a product in a spelled-out order, so that a Gluon kernel and a portable one can agree in it.

On NVIDIA's tensor cores, four threads hold a row, and columns c, c + 8, c + 16, ... lie in one of them.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def _halvings(count: int) -> int:
    return count.bit_length() - 1


@triton.jit
def fold(tile: tl.tensor, SUM: tl.constexpr) -> tl.tensor:
    """[rows, 8]: the sum or maximum of columns c, c + 8, c + 16, ...

    They are combined one after another. Triton 3.9's own reduction is a tree, which ptxas does not overlap with the
    exponentials.
    """
    ROWS: tl.constexpr = tile.shape[0]
    RUNS: tl.constexpr = tile.shape[1] // 8
    parts = (tile.reshape(ROWS, RUNS, 8).permute(0, 2, 1),)
    for _ in tl.static_range(_halvings(RUNS)):  # split the columns in halves, until each part is one column
        halves = ()
        for index in tl.static_range(len(parts)):
            pairs = parts[index].reshape(ROWS, 8, 2, parts[index].shape[2] // 2).permute(0, 1, 3, 2)
            halves = halves + pairs.split()
        parts = halves  # type: ignore[assignment]
    total = parts[0]
    for index in tl.static_range(1, len(parts)):
        total = total + parts[index] if SUM else tl.maximum(total, parts[index])
    return total.reshape(ROWS, 8)


@triton.jit
def thread_sums(tile: tl.tensor) -> tl.tensor:
    """[rows, 4]: a sum for each of the four threads that hold a row."""
    return tl.sum(fold(tile, True).reshape(tile.shape[0], 4, 2), 2)


@triton.jit
def total_of_threads(sums: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(sums.reshape(sums.shape[0], 2, 2), 2), 1)
