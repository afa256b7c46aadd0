"""Seeded families of random cases.

A *family* fixes whatever selects a compiled variant: backend, dtype, dims, the kind of layout, and which options
are on. Its *cases* draw all else, and two in five have model-like data. Every value comes from the CPU's
generators, so a seed means the same everywhere.
"""

import itertools
import os
import random
import traceback
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from tests.fuzz.model_like import ModelLike

CASES = 20  # a family, at full size
SIXTEEN_BITS = (torch.bfloat16, torch.float16)
LAYOUTS = ("contiguous", "aligned", "rows", "scattered")


class Draws(random.Random):
    def chance(self, probability=0.5):
        return self.random() < probability

    def one_of(self, *options):
        return self.choice(options)

    def size(self, most, least=1):
        """Tiny, anywhere, or beside a tile's edge."""
        edge = self.one_of(16, 32, 64, 128, 256) * self.randint(1, 3) + self.randint(-1, 1)
        size = self.one_of(least + self.randrange(4), self.randint(least, most), self.randint(least, most), edge)
        return size if least <= size <= most else self.randint(least, most)


class Case(Draws):
    """One case's draws and tensors, and a record of the call that it made."""

    def __new__(cls, *_):
        return super().__new__(cls)

    def __init__(self, seed, site, layout, small, model=None):
        super().__init__(seed)
        self.site, self.layout, self.small, self.arguments = site, layout, small, {}
        self.model, self.gain = model, model and model.gain  # None for Gaussian data
        self.generator = torch.Generator().manual_seed(self.getrandbits(63))

    def most(self, full, small):
        return small if self.small else full

    def randn(self, *shape, dtype=torch.float32, gain=1.0, step=None):
        """With a `step`, multiples of it."""
        values = torch.randn(shape, generator=self.generator) * gain
        return (values if step is None else (values / step).round() * step).to(dtype).to(self.site.device)

    def upstream(self, *shape, dtype=torch.float32):
        return self.randn(*shape, dtype=dtype, gain=self.gain or 1.0)

    def randint_tensor(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator)

    def offsets(self, lengths):
        """Offsets of these sequences, which need not begin at the first token or end at the last; and the tokens."""
        offsets = list(itertools.accumulate(lengths, initial=self.one_of(0, 0, 1, 5)))
        return offsets, offsets[-1] + self.one_of(0, 0, 2)

    def bounds(self, values):
        """Offsets or spans, in either index type and on either device."""
        dtype, device = self.one_of(torch.int32, torch.int64), self.one_of(self.site.device, "cpu")
        return torch.tensor(values, dtype=dtype, device=device)

    def laid_out(self, tensor, unused=None):
        """A copy in the family's layout, with poison all around it and NaN where `unused` marks its leading axes.

        "aligned" has whole rows, 16 elements apart or more; "rows" has them at odd places; in "scattered" no two
        elements touch. The axes come in any order. None of these choices selects another compiled variant.
        """
        if unused is not None:
            tensor = tensor.masked_fill(unused.view(*unused.shape, *[1] * (tensor.dim() - unused.dim())), torch.nan)
        strides, first = tensor.contiguous().stride(), 16 * self.randrange(3)
        if self.layout != "contiguous":
            strides, first = self._strides(tensor.shape), first + (self.layout != "aligned")
        span = sum(max(size - 1, 0) * stride for size, stride in zip(tensor.shape, strides, strict=True))
        poison = torch.nan if tensor.is_floating_point() else 0  # 0 names a real key
        room = torch.full((first + span + 1024,), poison, device=tensor.device).to(tensor.dtype)
        return room.as_strided(tensor.shape, strides, first).copy_(tensor)

    def _strides(self, shape):
        *outer, last = range(len(shape))
        whole_rows = self.layout != "scattered"
        axes = outer if whole_rows else [*outer, last]
        strides, reach = [1] * len(shape), shape[last] if whole_rows else 2
        for axis in self.sample(axes, len(axes)):
            aligned = 16 * (-(-reach // 16) + self.randrange(2))
            strides[axis] = max(aligned, 16) if self.layout == "aligned" else max(reach, 2) | 1
            reach = strides[axis] * max(shape[axis], 1)
        return strides

    def bind(self, operator, **options):
        """`operator` on the case's backend, recording its arguments."""

        def call(**inputs):
            self.arguments = inputs | options | {"backend": self.site.backend}
            return operator(**self.arguments)

        return call

    def describe(self):
        described = self.arguments | {"data": self.model or "Gaussian"}
        return "".join(f"\n    {name} = {_describe(value)}" for name, value in described.items())


def _describe(value):
    if isinstance(value, tuple | list) and any(isinstance(part, tuple | torch.Tensor) for part in value):
        return ", ".join(map(_describe, value))
    if not torch.is_tensor(value):
        return repr(value)
    values = f" {value.tolist()}" if not value.is_floating_point() and value.numel() <= 24 else ""
    layout = f"strides {value.stride()} from {value.storage_offset()}"
    return f"{value.dtype} {list(value.shape)} on {value.device}, {layout}{values}"


class Kind(NamedTuple):
    name: str
    families: int
    backends: tuple[str | None, ...]  # on a GPU, taken in turn
    traits: Callable  # (Draws, the dealt traits) -> further traits by name
    check: Callable  # (Case, all its traits)


class Family(NamedTuple):
    kind: Kind
    number: int

    def __str__(self):
        return f"{self.kind.name}-{self.number}"

    def traits(self):
        """Backends, dtypes and layouts are dealt in turn, so that even a few families have them all."""
        turn, place = divmod(self.number, len(self.kind.backends))
        backend = self.kind.backends[place]
        dtypes = SIXTEEN_BITS if backend == "hopper" else (*SIXTEEN_BITS, torch.float32)
        dealt = {"backend": backend, "dtype": dtypes[(turn + place) % len(dtypes)]}
        dealt["layout"] = LAYOUTS[(self.number + self.number // len(LAYOUTS)) % len(LAYOUTS)]
        return SimpleNamespace(**dealt | self.kind.traits(Draws(str(self)), SimpleNamespace(**dealt, turn=turn)))

    def run(self, site, cases=CASES, small=False, **overrides):
        """Reports every case that fails. With CASE=n in the environment, runs that one alone."""
        traits, failures = SimpleNamespace(**vars(self.traits()) | overrides), []
        numbers = [int(os.environ["CASE"])] if "CASE" in os.environ else range(cases)
        for number in numbers:
            model = ModelLike(Draws(f"{self}/{number}/data"), traits.dtype) if number % 5 in (1, 3) else None
            case = Case(f"{self}/{number}", site, traits.layout, small, model)
            try:
                self.kind.check(case, traits)
            except Exception as error:
                if len(numbers) == 1:
                    traceback.print_exc()
                place = traceback.extract_tb(error.__traceback__)[-1]
                where = f"{type(error).__name__} at {os.path.basename(place.filename)}:{place.lineno}"
                message = str(error).partition("\nassert ")[0][:400]  # without pytest's dump of the operands
                failures.append(f"CASE={number} (seed '{self}/{number}'): {where}: {message}{case.describe()}")
        if failures:
            heading = f"{len(failures)} of {len(numbers)} cases failed, with {vars(traits)}"
            pytest.fail("\n".join([heading, *failures]), pytrace=False)
