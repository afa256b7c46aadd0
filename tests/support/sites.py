"""Where a test runs: a backend on a device."""

from typing import NamedTuple

import pytest
import torch

ON_GPU = torch.cuda.is_available()
in_the_interpreter = pytest.mark.skipif(ON_GPU, reason="the interpreter runs where there is no GPU")


class Site(NamedTuple):
    backend: str
    device: str

    def randn(self, *shape, dtype=torch.float32):
        return torch.randn(*shape, device=self.device).to(dtype)

    def ints(self, values, dtype=torch.int32):
        return torch.as_tensor(values, dtype=dtype, device=self.device)


def _param(backend, device):
    marks = [pytest.mark.gpu] if device == "cuda" else []
    if (backend, device) == ("triton", "cpu"):
        marks.append(in_the_interpreter)
    return pytest.param(Site(backend, device), id=f"{backend}-{device}", marks=marks)


def site_params(*backends):
    places = [(backend, device) for backend in backends for device in ("cpu", "cuda")]
    return [_param(*place) for place in places if place != ("hopper", "cpu")]


def on(*backends):
    return pytest.mark.parametrize("site", site_params(*backends))


everywhere = on("reference", "triton")
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


def strided(tensor):
    """The same values with every stride unusual, at an odd storage offset."""
    room = torch.zeros([2 * size + 1 for size in reversed(tensor.shape)], device=tensor.device).to(tensor.dtype)
    view = room[(slice(1, None, 2),) * tensor.dim()].permute(*reversed(range(tensor.dim())))
    return view.copy_(tensor)


def far_apart(tensor):
    """The same values with 2^30 elements between rows. On a CPU the pages between stay untouched."""
    row = tensor[0].contiguous()
    room = torch.empty((len(tensor) - 1) * 2**30 + row.numel(), dtype=tensor.dtype, device=tensor.device)
    return room.as_strided(tensor.shape, (2**30, *row.stride())).copy_(tensor)


def garbage(tensor, size):
    """Integers like `tensor`: a third anywhere in their type's range, a third at its ends, a third around `0..size`."""
    limits = torch.iinfo(tensor.dtype)
    extremes = torch.tensor([limits.min, limits.min + 1, limits.max - 1, limits.max, -1, size])
    kinds = torch.stack(
        [
            torch.randint(limits.min, limits.max, tensor.shape),
            extremes[torch.randint(len(extremes), tensor.shape)],
            torch.randint(-size // 4, size + size // 4 + 1, tensor.shape),
        ]
    )
    return kinds.gather(0, torch.randint(3, (1, *tensor.shape)))[0].to(tensor)
