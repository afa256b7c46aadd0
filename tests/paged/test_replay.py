"""A tape writes as the call does, and skips no check of values on the CPU."""

import contextlib
from unittest import mock

import pytest
import torch

import longspan
from longspan.core import replay
from longspan.core.operator import Operator
from tests.support.as_a_gpu import launches_taped
from tests.support.compare import assert_identical
from tests.support.operators import BY_NAME, TABLES, Call, every_call
from tests.support.sites import on, strided


@pytest.fixture
def recorded_at_once(monkeypatch):
    monkeypatch.delattr(torch.Tensor, "new_empty")  # the poisoning would keep buffers out of the pool
    monkeypatch.setattr(replay, "RECORD_AFTER", 0)
    with contextlib.nullcontext() if torch.cuda.is_available() else launches_taped():
        yield


pytestmark = pytest.mark.usefixtures("recorded_at_once")


def only_tapes():
    return mock.patch.object(Operator, "__call__", side_effect=AssertionError("it took the long way"))


@every_call("triton", where=lambda call: call.example.name.startswith(("paged", "write")), brief_on=("triton",))
def test_a_tape_gives_the_results_of_new_tensors(call):
    with replay.suspended():
        expected = call.run(**call.inputs(4, seed=1))
    call.run(**call.inputs(4))
    with only_tapes():
        assert_identical(call.run(**call.inputs(4, seed=1)), expected)


@on("triton")
def test_a_tape_writes_back_to_bytes_that_it_had_to_copy_and_tells_autograd(site):
    kv, slots = site.randn(2, 576), site.ints([3, 20])
    first, second = (strided(site.ints(torch.zeros(2, 16, 656), torch.uint8)) for _ in range(2))
    longspan.paged.write_latents(first, kv, slots, backend="triton")
    loss = (second * site.randn(656).requires_grad_()).sum()
    with only_tapes():
        longspan.paged.write_latents(second, kv, slots, backend="triton")
    assert first.any() and torch.equal(first, second)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on("reference", "triton")
def test_tokens_move_within_a_cache_though_other_rows_have_left_a_tape(site):
    cache, slots = site.randn(4, 16, 8), site.ints(range(4, 52))
    longspan.paged.write_latents(cache, site.randn(48, 8), slots, backend=site.backend)
    for _ in range(2):
        tokens = cache.view(64, 8)
        expected = torch.cat([tokens[:4], tokens[:48], tokens[52:]])
        longspan.paged.write_latents(cache, tokens[:48], slots, backend=site.backend)
        assert_identical(tokens, expected)


@on("triton")
@pytest.mark.parametrize("example", ["paged_attention", "paged_select_topk"])
@pytest.mark.parametrize("wrong", TABLES)
def test_values_on_the_cpu_are_checked_every_time(site, example, wrong):
    call = Call(BY_NAME[example], site)
    inputs = call.inputs(1)
    on_host = ("key_lengths",) if wrong == "key_lengths" else (*TABLES, "cu_seqlens_q")
    inputs |= {name: inputs[name].long().cpu() for name in on_host}
    with mock.patch.object(replay, "on_host", lambda tensor: tensor.dtype == torch.int64):
        for _ in range(2):  # the public function is recorded first, and then its ops
            call.run(**inputs)
        inputs[wrong][1] = -1
        with pytest.raises(ValueError, match=f"^{wrong} must .* = -1"):
            call.run(**inputs)
