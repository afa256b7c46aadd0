"""Letting processes share Triton's disk cache, whatever order they reach the kernels in."""

import importlib
import pkgutil

import longspan


def settle() -> None:
    """Call before any launch. A kernel's key depends on which of its helpers were hashed before it."""
    import triton

    for module in pkgutil.walk_packages(longspan.__path__, "longspan."):
        if module.name.startswith(("longspan.device.", "longspan.ops.")):
            for each in vars(importlib.import_module(module.name)).values():
                if isinstance(each, triton.JITFunction):
                    hash(each)
