"""The package's kernels, which of them a call launches, and a limit on how long they may take."""

import ast
import contextlib
import faulthandler
import functools
import sys
from pathlib import Path
from unittest import mock

import torch

import longspan
from longspan.core import replay


@functools.cache
def entry_kernels():
    """{"ops.swiglu.triton_kernel._swiglu_kernel": "triton", ...}. Only a launched function's name ends in "kernel"."""
    root, kernels = Path(longspan.__file__).parent, {}
    for path in sorted(root.rglob("*.py")):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.FunctionDef) and node.name.endswith("kernel"):
                for language, _, rest in (ast.unparse(decorator).partition(".") for decorator in node.decorator_list):
                    if rest.startswith("jit"):
                        kernels[".".join([*path.relative_to(root).with_suffix("").parts, node.name])] = language
    return kernels


@contextlib.contextmanager
def launches():
    """Yields the growing set of the compiled kernels that are launched, named as by `entry_kernels`."""
    from triton import JITFunction

    from longspan.device import launch

    launched, run = set(), JITFunction.run

    def recorded(self, *args, **options):
        launched.add(f"{self.fn.__module__}.{self.fn.__name__}".removeprefix("longspan."))
        return run(self, *args, **options)

    replay.forget()
    launch._variants.clear()  # so that each kernel's next launch goes through Triton
    with mock.patch.object(JITFunction, "run", recorded):
        yield launched


@contextlib.contextmanager
def deadline(seconds):
    """A hung kernel cannot be interrupted, so this prints the stack and ends the process. pytest-xdist carries on."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__)
    try:
        yield
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    finally:
        faulthandler.cancel_dump_traceback_later()
