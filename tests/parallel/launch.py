"""Running a function on every rank of a world of real processes, which talk over loopback only."""

import datetime
import multiprocessing
import os
import sys
import tempfile

import torch
import torch.distributed as dist

LOOPBACK = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo")
# Ranks fork from a server that has paid for these imports once.
multiprocessing.set_forkserver_preload(
    ["pytest", "torch", "torch._dynamo", "torch.utils.checkpoint", "transformers.trainer"]
)


def _rank(rank, ranks, store, backend, device, timeout, function, args):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(0)
    timeout = datetime.timedelta(seconds=timeout)
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=ranks, timeout=timeout)
    function(*args)
    dist.destroy_process_group()


def launch(ranks, function, *args, backend="gloo", device="cpu", timeout=300):
    """The first rank to fail stops the others, and its traceback is raised here."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _rank,
            (ranks, f"{folder}/store", backend, device, timeout, function, args),
            ranks,
            start_method="forkserver" if device == "cpu" else "spawn",
        )
