"""Attention's kernels, and the op that runs them."""

from torch import Tensor

from longspan.core.backends import MAX_TOKENS, limit_obstacle
from longspan.core.inference import refuse_backward
from longspan.core.kernels import Kernel, Reason, Table, adds_in_any_order
from longspan.core.operator import Backward, Operator
from longspan.core.precision import compute_dtype
from longspan.core.sinks import sink_gradient
from longspan.device.obstacles import hopper_obstacle, triton_obstacle
from longspan.ops.attention import hopper_configs
from longspan.ops.attention.problem import Problem

# The decoding kernel runs where the others' tiles of queries would be part empty, or too few to fill the GPU.
PREFILL_TILE, FULL_GRID = 128, 128  # queries; programs
KEYS_PER_QUERY = 8  # at least, or splitting the keys gains little
FEW_KEYS = 512


def _portable_limits(problem: Problem) -> str | None:
    q, v = problem.q, problem.v
    return triton_obstacle(q) or limit_obstacle(
        ("a head dim", max(q.shape[-1], v.shape[-1]), 256),
        ("a token count", max(q.shape[0], problem.key_tokens), MAX_TOKENS - 1),
    )


def _hopper_limits(problem: Problem) -> str | None:
    q, v = problem.q, problem.v
    if obstacle := hopper_obstacle(q.device):
        return obstacle
    dim, value_dim = q.shape[-1], v.shape[-1]
    if q.element_size() != 2 or dim % 8 or value_dim % 8:
        return f"it takes 16-bit inputs whose head dims are multiples of 8, got {q.dtype} with {dim} and {value_dim}"
    if problem.scale <= 0:
        return f"it takes a positive scale, got {problem.scale}"
    most = max(q.shape[:-1].numel(), v.shape[:-1].numel()) * max(dim, value_dim)
    return limit_obstacle(("a tensor's element count", most, 2**34 - 16))  # TMA counts 16-byte units in an int32


def _varies_with_the_batch(problem: Problem) -> str | None:
    return "its rounding depends on the batch, and the call is batch-invariant" if problem.batch_invariant else None


def _not_decoding(problem: Problem) -> str | None:
    """Judged by totals, since each sequence's own lengths are known only on the device."""
    tokens, heads, _ = problem.q.shape
    few_queries = tokens <= PREFILL_TILE * problem.sequences or tokens * heads <= PREFILL_TILE * FULL_GRID
    many_keys = 0 < KEYS_PER_QUERY * tokens <= problem.k.shape[:-2].numel()
    if few_queries and many_keys and problem.sequences and problem.by_query is None:
        return None
    return "it is for a few queries on many keys, with no plan"


def _narrow_or_empty(problem: Problem) -> str | None:
    if problem.narrow and problem.backend != "hopper":
        return "a narrow window is faster on the portable kernel, whose small programs share a processor"
    return None if problem.q.numel() and problem.k.numel() else "its copies need at least one query and one key"


def _unordered(problem: Problem) -> str | None:
    """The order of the atomics can be fixed only along a band, and by a kernel that has a summer."""
    has_summer = hopper_configs.BACKWARD[hopper_configs.widths_for(problem)].summer_registers > 0
    return None if has_summer and problem.by_key is None else adds_in_any_order(problem)


def _tiny(problem: Problem) -> str | None:
    tokens, heads, _ = problem.q.shape
    if problem.backend is None and problem.k.shape[-3] <= FEW_KEYS and tokens * heads <= PREFILL_TILE * FULL_GRID:
        return "so small a call takes the host longer than the GPU, and the portable kernel is quicker to launch"
    return None


def _left_to_the_invariant_kernel(problem: Problem) -> str | None:
    if not problem.batch_invariant:
        return None
    if hopper_configs.matched_forward(problem) is None:
        return "the call is batch-invariant, and with these options decoding could not give this kernel's bits"
    return None if _not_decoding(problem) else "the batch-invariant kernel has the same bits, and decodes faster"


def _any_of(*reasons: Reason) -> Reason:
    return lambda problem: next(filter(None, (reason(problem) for reason in reasons)), None)


PORTABLE, HOPPER = (_portable_limits,), (_portable_limits, _hopper_limits)
FORWARD = Table(
    "attention",
    __package__,
    Kernel("triton_decode", "triton", PORTABLE, _any_of(_varies_with_the_batch, _not_decoding)),
    Kernel("hopper_forward", "hopper", HOPPER, _any_of(_left_to_the_invariant_kernel, _narrow_or_empty, _tiny)),
    Kernel("triton_forward", "triton", PORTABLE, _varies_with_the_batch),
    Kernel("triton_invariant", "triton", PORTABLE),
)
PAGED = Table(
    "paged.attention",
    __package__,
    Kernel("triton_decode", "triton", PORTABLE, _varies_with_the_batch),
    Kernel("triton_invariant", "triton", PORTABLE),
    also={"hopper": HOPPER},
)
BACKWARD = Table(
    "attention",
    __package__,
    Kernel("hopper_backward", "hopper", HOPPER, _any_of(_narrow_or_empty, _unordered)),
    Kernel("triton_backward", "triton", PORTABLE),
)
ON_RUNS = (*HOPPER, lambda problem: None if takes_runs(problem.q) else "its masks are for tiles of 64 keys")
FORWARD_ON_RUNS = Table("attention", __package__, Kernel("hopper_forward", "hopper", ON_RUNS))
BACKWARD_ON_RUNS = Table("attention", __package__, Kernel("hopper_backward", "hopper", ON_RUNS))


def takes_runs(q: Tensor) -> bool:
    suits = 192 < q.shape[-1] <= 256 and q.shape[-1] % 8 == 0 and q.element_size() == 2
    return suits and not (triton_obstacle(q) or hopper_obstacle(q.device))


def _outputs(problem: Problem) -> tuple[Tensor, Tensor]:
    q = problem.q
    return q.new_empty((*q.shape[:2], problem.v.shape[-1])), q.new_empty(q.shape[:2], dtype=compute_dtype(q.dtype))


def _forward(problem: Problem) -> tuple[Tensor, Tensor]:
    table = PAGED if problem.table is not None else FORWARD if problem.runs is None else FORWARD_ON_RUNS
    kernel = table.module_for(problem)
    out, lse = _outputs(problem)
    kernel.forward(problem, out, lse)
    return out, lse


def _backward(problem: Problem, grad_out: Tensor, grad_lse: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
    kernel = (BACKWARD if problem.runs is None else BACKWARD_ON_RUNS).module_for(problem)
    *gradients, delta = kernel.backward(problem, out, lse, grad_out, grad_lse)
    return gradients if problem.sink is None else [*gradients, sink_gradient(problem.sink, lse, delta)]


attention = Operator(
    "attention", _forward, _outputs, FORWARD, Backward(_backward, BACKWARD, ("q", "k", "v", "sink"), ("out", "lse"))
)
paged_attention = Operator("paged_attention", _forward, _outputs, PAGED)
refuse_backward(paged_attention, "paged.attention")
