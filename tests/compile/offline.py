"""Compile kernels for a GPU that is not there, through their real launchers.

Going through the launchers gives each kernel the divisibility hints of a real call, without which
pipelining, and most of the shared memory, would disappear. Needs TRITON_INTERPRET unset.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.code_generator import CodeGenerator
from triton.compiler.compiler import make_backend

from longspan.device import obstacles, ptxas

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
# architecture: (target, shared memory a program may use)
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024),
    "sm_100": (GPUTarget("cuda", 100, 32), 227 * 1024),
    "sm_120": (GPUTarget("cuda", 120, 32), 99 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024),
}


def python_output(*arguments, **variables):
    """What `python arguments...` prints. A process either interprets or compiles, so compiling takes a new one."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}  # a seventh less time
    command, root = [sys.executable, *arguments], Path(__file__).parents[2]
    process = subprocess.run(command, cwd=root, env=environment | variables, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


def mixes_levels(argument):
    """Whether a tuple holds both tuples and plain values. Triton 3.6 then loses the inner tuples' constants."""
    if not isinstance(argument, tuple):
        return False
    return len({isinstance(field, tuple) for field in argument}) > 1 or any(map(mixes_levels, argument))


def stand_in_driver(architecture):
    """From here on, Triton sees that GPU, and CPU tensors go to kernels."""
    driver = SimpleNamespace(
        get_current_target=lambda: TARGETS[architecture][0],
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_active_torch_device=lambda: torch.device("cpu"),
        utils=SimpleNamespace(get_device_properties=lambda device: {"multiprocessor_count": 132}),
    )
    triton.runtime.driver.set_active(driver)
    obstacles._kernel_obstacle = lambda *_: None


def pretend(architecture):
    """From here on, CPU tensors go to kernels, which compile and do not run. Returns the growing list."""
    stand_in_driver(architecture)
    compiled, run = [], triton.JITFunction.run

    def compile_only(self, *args, **options):
        assert not any(map(mixes_levels, args)), f"{self} would not compile under Triton 3.6"
        kernel = run(self, *args, **options | {"warmup": True})
        if kernel not in compiled:
            compiled.append(kernel)

    triton.JITFunction.run = compile_only
    return compiled


def stop_after_the_front_end():
    """From here on, kernels are only traced to Triton's first IR, and never cached.

    Returns the growing set of (function, line, column) of the syntax nodes that were traced.
    """
    traced, visit = set(), CodeGenerator.visit

    def recorded(generator, node):
        if hasattr(node, "lineno"):
            traced.add((generator.jit_fn.fn, node.lineno, node.col_offset))
        return visit(generator, node)

    def front_end(source, target, options, **_):
        backend, context = make_backend(target), ir.context()
        options = backend.parse_options(options)
        ir.load_dialects(context)
        backend.load_dialects(context)
        source.make_ir(target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context)
        return source

    CodeGenerator.visit = recorded
    triton.compiler.compile = ptxas._compile = front_end
    return traced


def is_serialised(ptx, code):
    """Whether ptxas waits after every product, though it was not asked to. Its warning, C7512, is not cached."""
    waits = code.count("WARPGROUP.DEPBAR")
    return waits >= code.count("GMMA.") and ptx.count("wgmma.wait_group") < ptx.count("wgmma.mma_async")


def resources(kernel):
    usage = {"name": kernel.name, "shared": kernel.metadata.shared, "registers": 0, "spilled": 0, "serialised": False}
    if "cubin" in kernel.asm:
        with tempfile.NamedTemporaryFile() as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            report = subprocess.check_output([CUOBJDUMP, "-res-usage", file.name], text=True)
            if "wgmma" in kernel.asm["ptx"]:
                code = subprocess.check_output([CUOBJDUMP, "-sass", file.name], text=True, stderr=subprocess.DEVNULL)
                usage["serialised"] = is_serialised(kernel.asm["ptx"], code)
        usage["registers"], usage["spilled"] = map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups())
    return usage
