"""Gradients at the ends of float16's range, and of very different sizes in one call."""

from functools import partial

import pytest
import torch

from tests.sparse_mla.cases import SCALE, attend, everywhere, operands, random_ids, upstream_for
from tests.sparse_mla.oracle import dense_sparse_mla, sparse_probabilities
from tests.support.compare import assert_accurate, assert_matches_oracle, results_and_gradients
from tests.support.roundings import attention_terms


def check_with_gain(site, inputs, ids, gain, scale=SCALE):
    q, kv, upstream = inputs["q"], inputs["kv"], [gain * x for x in upstream_for(site, inputs)]
    probabilities, _ = sparse_probabilities(q.double(), kv.double(), ids, scale)
    terms = attention_terms(probabilities, q, kv, kv[..., :512], upstream, scale)
    oracle = partial(dense_sparse_mla, indices=ids, scale=scale, value_dim=512)
    return assert_matches_oracle(attend(site, ids, scale), oracle, inputs, upstream, terms, gain=gain)


@everywhere
def test_loss_scaling_with_padding_and_all_negative_logits(site):
    """Padding's logit of 0 is far above the keys'. The scores' gradient passes 65,504, and q's does not."""
    inputs = operands(site, 3, 40, sinks=None, dtype=torch.float16)
    inputs["kv"][..., :512] *= 16
    inputs["q"] /= 64
    inputs["q"][..., 520], inputs["kv"][..., 520] = -160, 128
    ids = site.ints([[[4, -1, 7] + [-1] * 10], [[-1] * 12 + [9]], [list(range(13))]])
    ids[1, 0, :3] = ids[2, 0, :3]
    assert check_with_gain(site, inputs, ids, 2.0**11, 2.0**-10)["gradient of q"].isfinite().all()


@everywhere
def test_loss_scaling_with_padding_beside_one_negative_logit(site):
    """A lone key's score has almost no gradient, while padding would get all of `delta`, which overflows."""
    inputs = operands(site, 2, 4, sinks=None, dtype=torch.float16)
    inputs["kv"][..., :512] *= 32
    inputs["q"] /= 64
    inputs["q"][..., 520], inputs["kv"][..., 520] = -20, 16
    ids = site.ints([[[-1, 2, -1]], [[0, -1, -1]]])
    assert check_with_gain(site, inputs, ids, 2.0**11)["gradient of q"].isfinite().all()


@everywhere
def test_a_tiny_upstream_gradient(site):
    """The scores' gradient is far below float16's normal range, and large keys bring q's back into it."""
    inputs = operands(site, 2, 300, sinks=None, dtype=torch.float16)
    inputs["kv"][..., 512:] *= 512
    inputs["q"][..., :512] /= 4
    inputs["q"][..., 512:] /= 512
    check_with_gain(site, inputs, random_ids(site, inputs, 300), 2.0**-14)


@everywhere
@pytest.mark.parametrize("groups", [1, 2])
def test_repeatable_sums_keep_a_small_document_beside_a_large_one(site, groups):
    dtype = torch.bfloat16 if site.device == "cuda" else torch.float32  # float16 has no such range
    inputs = operands(site, 4, 16, 16 * groups, groups, sinks=None, dtype=dtype)
    ids = torch.randint(8, (4, groups, 12), dtype=torch.int32, device=site.device)
    ids[2:] += 8
    upstream = upstream_for(site, inputs)
    for x in upstream:
        x[2:, :16] *= 1e-15
        x[:2, 16:] *= 1e-15
    oracle = partial(dense_sparse_mla, indices=ids, scale=SCALE, value_dim=512)
    wide = {name: x.double() for name, x in inputs.items()}
    runs = ((attend(site, ids, deterministic=True), inputs), (oracle, wide), (oracle, inputs))
    gradients = [results_and_gradients(*run, upstream)["gradient of kv"] for run in runs]
    for keys in (slice(0, 8), slice(8, 16)):
        for group in range(groups):
            assert_accurate(*(x[keys, group] for x in gradients))
