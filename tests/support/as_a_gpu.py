"""Two things that otherwise need a GPU, in Triton's interpreter: checking addresses, and launching from a tape."""

import contextlib
import ctypes
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map
from triton.runtime import interpreter

from longspan.core import replay, tape
from longspan.device import launch


def off_the_host():
    """Offsets, tables and lengths go to the kernels unchecked, and calls may be recorded."""
    return mock.patch.object(replay, "on_host", lambda tensor: False)


@contextlib.contextmanager
def addresses_checked():
    """A load or store fails unless it lies in the storage of one of its launch's tensors. Yields the kernels' names."""
    builder, start, storages, launched = interpreter.InterpreterBuilder, launch._launch_through_triton, [], set()

    def noted(kernel, programs, device, args, options):
        launched.add(f"{kernel.fn.__module__}.{kernel.fn.__name__}".removeprefix("longspan."))
        given = [x.untyped_storage() for x in tree_leaves(args) if torch.is_tensor(x)]
        storages[:] = np.array([[x.data_ptr(), x.data_ptr() + x.nbytes()] for x in given], np.uint64).T
        return start(kernel, programs, device, args, options)

    def checked(access, mask_at):
        def check_then_access(self, pointers, *args, **options):
            used = np.broadcast_to(args[mask_at].data, pointers.data.shape).astype(bool)
            addresses, (low, high) = pointers.data[used][:, None], storages
            size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
            assert ((addresses >= low) & (addresses + size <= high)).any(1).all(), "an access is out of bounds"
            assert not (addresses % size).any(), "an access is misaligned"
            return access(self, pointers, *args, **options)

        return check_then_access

    with (
        mock.patch.object(launch, "_launch_through_triton", noted),
        mock.patch.object(builder, "create_masked_load", checked(builder.create_masked_load, 0)),
        mock.patch.object(builder, "create_masked_store", checked(builder.create_masked_store, 1)),
    ):
        yield launched


def _at(address, dtype):
    """All that the interpreter reads of a tensor is its dtype and address."""
    return torch.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype=dtype)


def _restored(form, value):
    """An argument as the kernel takes it, from the addresses and plain tuples of a tape."""
    if isinstance(form, tuple):
        return getattr(form, "_make", tuple)(map(_restored, form, value))
    return _at(value, form) if isinstance(form, torch.dtype) else value


def _launch_and_note(kernel, programs, device, args, options):
    def run(*arguments):
        kernel.run(*arguments, grid=(programs,), warmup=False, **options)

    with torch._C.DisableTorchFunction():
        forms = tree_map(lambda x: x.dtype if torch.is_tensor(x) else x, args)
        run(*args)
    tape.note_launch(lambda _, play, *tensors: play(None, *tensors), lambda _, *x: run(*_restored(forms, x)), (), args)


@contextlib.contextmanager
def launches_taped():
    """A signature's first call is recorded, launches and all, and the next is replayed."""
    with (
        off_the_host(),
        mock.patch.object(replay, "RECORD_AFTER", 0),
        mock.patch.object(launch, "_launch_through_triton", _launch_and_note),
    ):
        yield
