"""Compile kernels for a GPU that is not there, through their real launchers.

Going through the launchers gives each kernel the divisibility hints of a real call, without which
pipelining, and most of the shared memory, would disappear. Needs TRITON_INTERPRET unset.
"""

import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from longspan.core import backends

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
# architecture: (target, shared memory a program may use)
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024),
    "sm_100": (GPUTarget("cuda", 100, 32), 227 * 1024),
    "sm_120": (GPUTarget("cuda", 120, 32), 99 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024),
}


def pretend(architecture):
    """From here on, CPU tensors go to kernels, which compile and do not run. Returns the growing list."""
    driver = SimpleNamespace(
        get_current_target=lambda: TARGETS[architecture][0],
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_active_torch_device=lambda: torch.device("cpu"),
        utils=SimpleNamespace(get_device_properties=lambda device: {"multiprocessor_count": 132}),
    )
    triton.runtime.driver.set_active(driver)
    backends._kernel_obstacle = lambda *_: None
    compiled, run = [], triton.JITFunction.run

    def compile_only(self, *args, **options):
        kernel = run(self, *args, **options | {"warmup": True})
        if kernel not in compiled:
            compiled.append(kernel)

    triton.JITFunction.run = compile_only
    return compiled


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
