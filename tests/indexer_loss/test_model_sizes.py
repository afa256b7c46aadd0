"""The indexer loss at the models' shapes, on a GPU."""

import pytest
import torch

from tests.indexer_loss.cases import arguments, both_stages, check, everything, exact_lse, pooled_arguments
from tests.indexer_loss.oracle import dense_loss
from tests.support.compare import assert_accurate
from tests.support.memory import temporary_bytes
from tests.support.sites import Site

pytestmark = pytest.mark.gpu
GPU = Site(None, "cuda")
GLM = {"index": (32, 128), "attention": (64, 576), "dtype": torch.bfloat16}


@both_stages
def test_glm_heads(stage):
    call = arguments(GPU, stage, 200, 3000, 2048, **GLM)
    # In eighths the indexer's dots are exact, so that rounding cannot open or close a ReLU.
    call |= {name: (call[name] * 8).round() / 8 for name in ("index_q", "index_k")}
    check(GPU, call)
    check(GPU, call, lse=exact_lse(call), deterministic=True)


@both_stages
@pytest.mark.parametrize(
    ("pool_size", "groups", "topk", "index", "attention"),
    [(16, 1, 128, (32, 128), (64, 512)), (4, 2, 512, (4, 128), (16, 256))],
    ids=["glm5_next", "qwen4"],
)
def test_pooled_models(stage, pool_size, groups, topk, index, attention):
    sizes = GLM | {"index": index, "attention": attention}
    call = pooled_arguments(GPU, stage, pool_size, groups, 150, 2400 // pool_size, topk, **sizes)
    call |= {name: (call[name] * 8).round() / 8 for name in ("index_q", "index_k")}
    check(GPU, call)


@pytest.mark.parametrize(("stage", "tokens"), [("sparse", 163_840), ("dense", 65_536)])
@pytest.mark.usefixtures("much_gpu_memory")
def test_memory_and_the_last_rows_of_a_long_input(stage, tokens):
    def randn(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    rows = {"index_q": randn(tokens, 32, 128), "weights": randn(tokens, 32).float() / 6, "q": randn(tokens, 64, 576)}
    keys = {"index_k": randn(tokens, 128), "kv": randn(tokens, 1, 576), "scale": 1 / 16}
    allowed = 256 * 2**20 + 4 * tokens * (128 + 64 + 64)  # with the keys' accumulator and the rows' statistics
    if stage == "sparse":
        rows["indices"] = torch.randint(tokens, (tokens, 1, 2048), device="cuda", dtype=torch.int32)
        allowed += 4 * tokens * 2048
    else:
        ends = torch.arange(1, tokens + 1, device="cuda")
        rows |= {"starts": (ends - 1) // 20_000 * 20_000, "ends": ends}
    kept = {}

    def run():
        return kept.update(everything(GPU, rows | keys, sink=torch.zeros(64, device="cuda"))) or dict(kept)

    assert temporary_bytes(run, "cuda") < allowed
    last = {name: x[-4:] for name, x in rows.items()} | keys | {"sink": torch.zeros(64, device="cuda")}
    exact = dense_loss(**last | {"index_q": last["index_q"].double()})
    assert_accurate(kept["result 0"][-4:], exact, exact, precision=torch.float16)
