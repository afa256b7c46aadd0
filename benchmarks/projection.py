"""A projection for many GPUs: one rank's measured compute, plus its bytes at an assumed bandwidth."""

from typing import Any

from benchmarks.cases import parallel as cases
from benchmarks.trial import OURS

# Assumed, not measured: the bytes a second that one GPU sends, over NVLink or over its own 400 Gb/s port.
BANDWIDTHS = {8: 300e9, 64: 40e9}
HEADER = ["GPUs", "Step", "Compute, measured", "Sent per rank", "Transfer, assumed", "Projected sum"]
BF16, FLOAT32 = 2, 4  # bytes


def sent_bytes(step: str, tokens: int, ranks: int) -> float:
    """What one rank sends to the others, which is also what it receives."""
    exchanged = 2 * sum(cases.dense_heads(ranks)) * cases.DENSE_DIM * BF16  # q, out, k and v, or their gradients
    per_token = {
        cases.SELECT: cases.INDEX_DIM * BF16,
        cases.MLA_FORWARD: cases.DIM * BF16,
        cases.MLA_BACKWARD: cases.DIM * FLOAT32,
        cases.LOSS: (cases.INDEX_DIM + cases.DIM) * BF16 + cases.INDEX_DIM * FLOAT32,
        cases.DENSE_FORWARD: exchanged,
        cases.DENSE_BACKWARD: exchanged,
    }
    return per_token[step] * tokens * (ranks - 1) / ranks


def _line(row: dict[str, Any], ranks: int) -> list[str]:
    sent, compute = sent_bytes(row["step"], row["tokens"], ranks), row["results"][OURS]["ms"]
    transfer = sent / BANDWIDTHS[ranks] * 1e3
    return [
        str(ranks),
        row["step"],
        f"{compute:,.1f} ms",
        f"{sent / 2**20:,.0f} MiB",
        f"{transfer:,.1f} ms at {BANDWIDTHS[ranks] / 1e9:.0f} GB/s",
        f"{compute + transfer:,.1f} ms",
    ]


def table(rows: list[dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """The header and lines, from stored result rows. Other operators' rows, and other token counts, are left out."""
    return HEADER, [
        _line(row, trials.keywords["ranks"])
        for case, (tokens, trials) in cases.CASES.items()
        for row in rows
        if (row["operator"], row["case"], row["tokens"]) == ("parallel", case, tokens)
    ]
