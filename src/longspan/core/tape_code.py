"""Turning a recording's lines into a function. For attention with offsets, it is about this:

    def run(stream, t0, t1, t2, t3):          # q, k, v, offsets
        pool = t0.new_empty(4352, dtype=uint8)
        p0, p1, p2, p3 = ...                  # their addresses
        p4 = pool.data_ptr() + 4096           # the ordered offsets
        order(1, 1, 1, stream, ..., p4, p3, 3, 1, ...)
        t6 = t0.new_empty(128, 8, 128, dtype=bfloat16)
        p6, p8 = t6.data_ptr(), pool.data_ptr() + 0
        forward(16, 1, 1, stream, ..., p6, p8, None, ((p0, 0, 1024, 128, 1), ...), ...)
        return t6

A view that only kernels read is just an address, and so is such a buffer: those share one allocation, the *pool*.
The text names every value as a constant, so calls that differ only in their sizes share the compiled code.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

ALIGNMENT = 256  # bytes, of each buffer in the pool


class Line(NamedTuple):
    target: str | None  # t<n> is a tensor, and p<n> its address
    text: str
    reads: set[str]
    owners: frozenset[str] = frozenset()  # the tensors behind the addresses that it reads
    optional: bool = False  # it has no effect but its target
    room: int | None = None  # the bytes behind this address, if the pool could hold them


class Code:
    def __init__(self) -> None:
        self.lines: list[Line] = []
        self.constants: list[Any] = []

    def constant(self, value: Any) -> str:
        if value is None:
            return "None"
        self.constants.append(value)
        return f"c{len(self.constants) - 1}"

    def function(self, inputs: list[str], reuses_memory: bool) -> Callable[..., Any]:
        """Its peak memory is the call's. So if that freed a buffer before it made another, there is no pool."""
        *lines, returned = self.lines
        texts, needed, pooled = [returned.text], set(returned.reads), 0
        alive = {*inputs, *needed}
        for line in reversed(lines):
            if line.optional and line.target not in needed:
                continue
            if line.room is not None and not reuses_memory and needed.isdisjoint(line.reads):
                texts.append(f"{line.target} = start + {self.constant(pooled)}")
                pooled += -(-max(line.room, 1) // ALIGNMENT) * ALIGNMENT
                continue
            if reuses_memory:
                used = {name for name in (line.target, *line.reads, *line.owners) if name and name[0] == "t"}
                texts += [f"del {name}" for name in sorted(used - alive)]
                alive |= used
            texts.append(line.text if line.target is None else f"{line.target} = {line.text}")
            needed |= line.reads
        if pooled:
            allocation = f"{inputs[0]}.new_empty({self.constant(pooled)}, dtype={self.constant(torch.uint8)})"
            texts += ["start = pool.data_ptr()", f"pool = {allocation}"]
        return _maker(len(self.constants), ", ".join(inputs), "\n  ".join(reversed(texts)))(*self.constants)


@functools.lru_cache(256)
def _maker(constants: int, inputs: str, body: str) -> Callable[..., Any]:
    names: dict[str, Any] = {}
    parameters = ", ".join(f"c{number}" for number in range(constants))
    source = f"def make({parameters}):\n def run(stream, {inputs}):\n  {body}\n return run"
    exec(compile(source, "<longspan tape>", "exec"), names)
    return names["make"]
