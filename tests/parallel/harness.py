"""What each rank uses to compare a sharded call with the one-process call on the whole tensors."""

import contextlib
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

import longspan
from longspan import parallel
from longspan.parallel import Sharding
from tests.support.compare import assert_accurate, results_and_gradients

COLLECTIVES = ("all_gather", "reduce_scatter", "all_to_all_single", "all_reduce")


class Setting(NamedTuple):
    """The defaults are small; `MODEL` has the sizes that the Hopper kernels take."""

    device: str = "cpu"
    dtype: torch.dtype = torch.float64
    backend: str | None = None
    stretch: int = 1  # multiplies the documents' lengths
    head_dims: tuple[int, int] = (6, 5)  # of keys and values
    latent: tuple[int, int, int] = (4, 10, 7)  # heads, dim and value dim
    index: tuple[int, int] = (2, 7)  # heads and dim
    topk: int = 6

    def randn(self, *shape, dtype=None):
        """Drawn on the CPU, where ranks with one seed agree."""
        return torch.randn(shape).to(self.device, dtype or self.dtype)

    def whole_numbers(self, *shape, dtype=None):
        """Scores made of these are exact, and often tie."""
        return torch.randint(-2, 3, shape).float().to(self.device, dtype or self.dtype)

    @property
    def wide(self):
        return torch.promote_types(self.dtype, torch.float32)


MODEL = Setting("cuda", torch.bfloat16, None, 32, (128, 128), (64, 576, 512), (32, 128), 256)


class Batch(NamedTuple):
    offsets: torch.Tensor
    sharding: Sharding

    @property
    def tokens(self):
        return self.sharding.total_tokens


def ranks_of(group):
    return dist.get_world_size() if group is None else group.size()


def batches(setting, group=None):
    """Documents that cross ranks, with an empty one and tokens outside them; then an empty shard; then no tokens."""
    offsets, tokens = torch.tensor([2, 9, 9, 30, 35]) * setting.stretch, 36 * setting.stretch + 1
    yield Batch(offsets, Sharding.contiguous(tokens, group))
    yield Batch(offsets, Sharding.balanced(offsets.to(setting.device), group, tokens))
    few = torch.tensor([0, max(ranks_of(group) - 1, 1)])
    yield Batch(few, Sharding.balanced(few, group))
    yield Batch(few[:1], Sharding.contiguous(0, group))


@contextlib.contextmanager
def recorded_collectives():
    """Yields a list that gets each collective's name and dtype."""
    calls = []

    def record(name, collective, *args, **options):
        calls.append((name, (args[1] if name == "all_gather" else args[0]).dtype))
        return collective(*args, **options)

    with mock.patch.multiple(dist, **{name: partial(record, name, getattr(dist, name)) for name in COLLECTIVES}):
        yield calls


def shares(sharding, tensors):
    """This rank's rows of each tensor but the sink, which stays whole."""
    return {name: x if name == "sink" else sharding.split(x) for name, x in tensors.items()}


def summed(x, group):
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def compare(setting, sharding, name, trained, by_row=None, wrap=lambda function: function, own=None, **options):
    """Results and gradients of `parallel.<name>`, judged against the float64 reference on one process.

    The one-process call on the same backend sets the error allowed. `trained` and `by_row` are whole.
    `own` replaces arguments of the sharded call alone. Returns the collectives made.
    """
    by_row, precision = by_row or {}, setting.dtype

    def widened(tensors):
        return {key: x.double() if x.is_floating_point() else x for key, x in tensors.items()}

    alone = partial(getattr(longspan, name), **options)
    with torch.no_grad():
        results = alone(**trained, **by_row, backend=setting.backend)
    upstream = [setting.randn(*x.shape) for x in (results if isinstance(results, tuple) else (results,))]
    plain = results_and_gradients(partial(alone, **by_row, backend=setting.backend), trained, upstream)
    exact = results_and_gradients(partial(alone, **widened(by_row), backend="reference"), widened(trained), upstream)

    fixed = options | shares(sharding, by_row) | (own or {})
    sharded = wrap(partial(getattr(parallel, name), sharding=sharding, backend=setting.backend, **fixed))
    inputs = shares(sharding, trained)
    before = {key: x.clone() for key, x in inputs.items()}
    with recorded_collectives() as calls:
        actual = results_and_gradients(sharded, inputs, [sharding.split(x) for x in upstream])
    torch.testing.assert_close(inputs, before, rtol=0, atol=0)

    for key, x in actual.items():
        assert x.dtype == plain[key].dtype, key
        whole = summed(x, sharding.group) if key == "gradient of sink" else sharding.gather(x.detach())
        assert_accurate(whole, exact[key], plain[key], f"{name} on {sharding}: {key}", precision)
    return calls
