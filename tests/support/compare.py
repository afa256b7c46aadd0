"""The one comparator: row by row, no worse than twice PyTorch in the same dtype, plus a rounding floor."""

import torch

FLOOR = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2 * 2**-10, torch.bfloat16: 2 * 2**-7}
FLOOR[torch.float8_e4m3fn] = 1e-3  # the selector's scores of Gaussian data, as tensor cores sum them


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_accurate(actual, exact, plain, name="result", precision=None, terms=None, drift=0.0):
    """`exact` is the float64 oracle's result and `plain` the oracle's in the inputs' own dtype.

    The floor is relative to the row's largest magnitude, or to the tensor's typical one where a
    row cancels to less. `precision` is the inputs' dtype, for results that are stored wider.
    `terms` is, per row, the magnitude of a rounded term that cancels inside the result.
    `drift` is the probabilities' relative error, where logits are large enough for it to show.
    """
    assert actual.shape == exact.shape, name
    floor = FLOOR[precision or actual.dtype] + drift
    actual, exact, plain = (torch.atleast_1d(x.detach().double()) for x in (actual, exact, plain))
    finite = exact.isfinite()
    torch.testing.assert_close(actual[~finite], exact[~finite], equal_nan=True, msg=f"{name}: non-finite values")
    if not finite.any():
        return

    def row_max(x):
        return x.where(finite, 0).abs().amax(-1)

    size = row_max(exact).clamp(min=exact[finite].square().mean().sqrt())
    if terms is not None:
        size = size.maximum(terms)
    allowed = 2 * row_max(plain - exact).nan_to_num(0, 0) + floor * size
    error = row_max(actual - exact)
    bad = ~(error <= allowed)
    assert not bad.any(), (
        f"{name}: {int(bad.sum())} of {bad.numel()} rows are off, first {bad.nonzero()[:1].tolist()}: "
        f"error {error[bad].flatten()[0]:.3g}, allowed {allowed[bad].flatten()[0]:.3g}"
    )


def assert_accurate_in_range(actual, exact, plain, name, precision, terms=None, drift=0.0):
    """`assert_accurate`, for results that reach the ends of their dtype.

    An infinity stands for any value from the largest finite one on. Below the normal range, steps stop shrinking.
    """
    limits = torch.finfo(actual.dtype)
    least = exact.new_tensor(limits.tiny)
    overflowed = actual.sign() * (actual.sign() * exact).clamp(min=limits.max)
    actual = actual.double().where(~actual.isinf(), overflowed)
    assert_accurate(actual, exact, plain, name, precision, least if terms is None else least.maximum(terms), drift)


def results_and_gradients(function, inputs, upstream):
    """`function`'s results by position, then its inputs' gradients by name. No `upstream` is ones."""
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    results = function(**leaves)
    results = results if isinstance(results, tuple) else (results,)
    upstream = upstream or [torch.ones_like(result) for result in results]
    grads = [grad.to(result.dtype) for grad, result in zip(upstream, results, strict=True)]
    gradients = torch.autograd.grad(results, list(leaves.values()), grads)
    return {f"result {i}": x for i, x in enumerate(results)} | {
        f"gradient of {name}": x for name, x in zip(leaves, gradients, strict=True)
    }


def assert_matches_oracle(function, oracle, inputs, upstream, terms=None, given=None, gain=None, drift=0.0):
    """Forward and backward. The first input's dtype is the call's precision.

    `function` gets `given`, if there are any: the inputs with NaN where they must not matter.
    A `gain` is the power of two that `upstream` has been multiplied by. PyTorch's error is taken without it, since
    PyTorch's own steps would overflow or vanish, and results may then reach the ends of their dtype.
    """
    precision, given = next(iter(inputs.values())).dtype, given or inputs
    before = {name: x.clone() for name, x in given.items()}
    actual = results_and_gradients(function, given, upstream)
    exact = results_and_gradients(oracle, {name: x.double() for name, x in inputs.items()}, upstream)
    plain = results_and_gradients(oracle, inputs, upstream if gain is None else [x.double() / gain for x in upstream])
    for name in actual:
        judge, yardstick = assert_accurate if gain is None else assert_accurate_in_range, plain[name]
        if gain is not None and name.startswith("gradient"):
            yardstick = yardstick.double() * gain
        judge(actual[name], exact[name], yardstick, name, precision, (terms or {}).get(name), drift)
    torch.testing.assert_close(given, before, rtol=0, atol=0, equal_nan=True)
    return actual


def delta_terms(out, upstream, mean_key, scale):
    """The size, per row, of the term that kernels subtract in q's gradient.

    That term is `scale * sum(out * upstream) * mean_key`, with keys weighted by their probabilities.
    Like every flash backward, the kernels take it from the saved `out`, rounded once to its dtype.
    """
    return abs(scale) * (out.double() * upstream).norm(dim=-1) * mean_key.abs().amax(-1)


def sink_terms(oracle, inputs, upstream):
    """The same for the sinks, whose gradient sums that term over the tokens. With one head, the sum can come near 0."""
    if "sink" not in inputs:
        return {}
    wide = {name: x.double() for name, x in inputs.items()}
    out, lse = oracle(**wide)
    probabilities = (wide["sink"][..., None, :] - lse).exp()
    return {"gradient of sink": (probabilities * (out * upstream[0]).norm(dim=-1)).norm(dim=-2).amax(-1)}
