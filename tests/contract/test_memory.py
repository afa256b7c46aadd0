"""Memory grows as the tokens do, and running out of it leaves nothing broken."""

import contextlib
import gc

import torch

from longspan.core.memory import peak_bytes
from tests.support.memory import temporary_bytes
from tests.support.operators import compiled, every_call, on_gpu


def usual_length(call):
    """Long enough that the chunks, which do grow as queries x keys at first, have their full height."""
    if call.site.backend != "reference":
        return 16_384
    return 2048 if on_gpu(call) or "select" in call.example.name else 768  # its chunks end where documents do


def peak(call, tokens):
    inputs = call.inputs(tokens)
    gc.collect()  # garbage that is freed during the call would hide its peak
    return peak_bytes(lambda: call.everything(inputs, upstream=torch.ones_like), torch.device(call.site.device))[1]


def row_by_row(call):
    return call.example.invariant and call.site.backend == "reference"


@every_call(where=lambda call: compiled(call) and not row_by_row(call), brief_on=())
def test_peak_memory_grows_as_the_tokens_do(call):
    tokens, times = usual_length(call), 10 if on_gpu(call) else 3
    call.expected()  # libraries take their own workspaces on first use
    slack = 1.5 if call.site.backend == "reference" else 1.1  # its last chunk lives until the next is made
    short = peak(call, tokens)  # first: autograd's thread may free a call's tensors late, which hides a smaller peak
    assert 0 < peak(call, times * tokens) <= slack * times * short


@every_call(where=row_by_row)
def test_an_invariant_reference_holds_one_row_at_a_time(call):
    def temporary(tokens):
        inputs = call.inputs(tokens)
        return temporary_bytes(lambda: call.run(**inputs), "cpu")

    assert 0 < temporary(45) <= 3 * temporary(15)


@every_call(where=lambda call: call.example.trained)
def test_what_is_saved_grows_as_the_tokens_do(call):
    def saved(tokens):
        inputs, sizes = call.inputs(tokens), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x.detach(), lambda x: x):
            call.run(**inputs | call.leaves(inputs))
        return sum(sizes)

    # Equal steps in length add equal amounts, however small the share of a quadratic part would be.
    first, second, third = map(saved, (15, 30, 45))
    assert 0 < second - first == third - second


@contextlib.contextmanager
def only_free(size):
    """This process can allocate about `size` more bytes. Others on the GPU are not affected."""
    gc.collect()
    torch.cuda.empty_cache()
    reserved, total, plugs = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[1], []
    try:
        torch.cuda.set_per_process_memory_fraction(reserved / total)
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:  # fill the gaps between live tensors
                plugs.append(torch.empty(2**20 + 512, dtype=torch.uint8, device="cuda"))
        torch.cuda.set_per_process_memory_fraction((reserved + size) / total)
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@every_call(where=on_gpu)
def test_a_call_after_running_out_of_memory(call):
    inputs = call.inputs(8 * usual_length(call))

    def sample():
        results = call.everything(inputs, upstream=torch.ones_like)
        return {name: x[:: len(x) // 100 + 1].clone() for name, x in results.items()}

    sample()
    expected, needed = peak_bytes(sample, torch.device("cuda", torch.cuda.current_device()))
    gc.collect()
    held, failures = torch.cuda.memory_allocated(), 0
    for share in (0.1, 0.4, 0.7, 0.95):  # so that the forward and the backward each fail part of the way through
        try:
            with only_free(share * needed):
                sample()
        except torch.OutOfMemoryError:
            failures += 1
        call.assert_repeats(sample(), expected)
        gc.collect()  # only now: autograd's thread may hold a failed backward's tensors until its next one
        assert torch.cuda.memory_allocated() <= held
    assert failures
