"""The sweep's processes, as the main one sees them."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.sweep.shapes import Shape

Group = list[Shape]


def _set_up() -> None:
    from benchmarks import cache_keys

    cache_keys.settle()


def _call(function: str, *arguments: object) -> Any:
    from benchmarks.sweep import worker  # so that the workers need not wait for this process to import torch

    return getattr(worker, function)(*arguments)


class Worker:
    """A process, and the shapes that it has checked. It also times them, since cuDNN's plans live in the process."""

    def __init__(self) -> None:
        self.groups: list[Group] = []
        self.failures: dict[str, str] = {}
        self._start()

    def _start(self) -> None:
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_up)

    def call(self, function: str, group: Group) -> Any:
        """None if it raised. The process is then replaced, since a fault leaves its GPU unusable."""
        try:
            return self.process.submit(_call, function, group).result()
        except Exception as error:
            self.failures |= {shape.name: f"lost with its process: {error!r:.200}" for shape in group}
            self.process.shutdown()
            self._start()
            return None

    def check_all(self, waiting: list[Group]) -> None:
        while True:
            try:
                group = waiting.pop()
            except IndexError:
                return
            failures = self.call("check", group)
            self.failures |= failures or {}
            self.groups.append([shape for shape in group if shape.name not in self.failures])

    def describe_run(self) -> dict[str, Any]:
        return self.process.submit(_call, "describe_run").result()
