"""Bad arguments raise before any work, and the message names the cause."""

from operator import attrgetter

import pytest
import torch
from torch import ones, tensor

import longspan
from tests.support.operators import PLAN as PLAN_TENSORS
from tests.support.operators import Call, every_example
from tests.support.sites import Site

ATTENTION = {"q": ones(6, 4, 8), "k": ones(6, 2, 8), "v": ones(6, 2, 8)}
PADDED = {"k": ones(1, 6, 2, 8), "v": ones(1, 6, 2, 8)}
SELECT = {
    "q": ones(3, 2, 8),
    "k": ones(5, 8),
    "weights": ones(3, 2),
    "starts": tensor([0, 0, 0]),
    "ends": tensor([5, 5, 5]),
    "topk": 2,
}
SPARSE_MLA = {"q": ones(3, 4, 8), "kv": ones(5, 2, 8), "indices": ones(3, 2, 6).int(), "scale": 1.0, "value_dim": 4}
RANGES = {"q_ranges": tensor([[0, 6]]), "k_ranges": tensor([[1, 4]]), "query_len": 6, "key_len": 6}
PLAN = longspan.plan_ranges(**RANGES)
BATCH = {"block_table": tensor([[2, 0], [1, -1]]), "key_lengths": tensor([17, 16])}
INDEX_BYTES, LATENT_BYTES = ones(3, 16, 132).byte(), ones(3, 16, 656).byte()
IN_FP8 = {"q": ones(2, 4, 128).to(torch.float8_e4m3fn), "index_pages": INDEX_BYTES}
WRONG_BATCHES = [
    ({"key_lengths": tensor([1])}, ValueError, r"key_lengths must have shape \[2\], got \[1\]"),
    ({"key_lengths": tensor([1, -1])}, ValueError, r"key_lengths must lie in 0..32, .* key_lengths\[1\] = -1"),
    ({"key_lengths": tensor([33, 1])}, ValueError, r"key_lengths must lie in 0..32, .* key_lengths\[0\] = 33"),
    ({"key_lengths": tensor([2**32, 1])}, ValueError, r"key_lengths\[0\] = 4294967296"),
    ({"key_lengths": tensor([17, 17])}, ValueError, r"block_table must name .* 3 pages .* block_table\[1, 1\] = -1"),
    ({"block_table": tensor([[2, 3], [1, 0]])}, ValueError, r"block_table\[0, 1\] = 3"),
    ({"block_table": tensor([[2**32, 0], [1, 0]])}, ValueError, r"block_table\[0, 0\] = 4294967296"),
    ({"block_table": tensor([[0]]), "key_lengths": tensor([1])}, ValueError, "q must have one query for each of"),
    ({"cu_seqlens_q": tensor([0, 2])}, ValueError, r"cu_seqlens_q must have shape \[3\], got \[2\]"),
    ({"batch_invariant": 1}, TypeError, "batch_invariant must be a bool"),
]
VALID = {
    "plan_ranges": RANGES,
    "range_attention": ATTENTION | {"plan": PLAN},
    "attention": ATTENTION,
    "select_topk": SELECT,
    "causal_ranges": {"cu_seqlens": tensor([0, 4]), "query_len": 4},
    "sparse_mla": SPARSE_MLA,
    "sparse_attention": ATTENTION | {"indices": ones(6, 2, 3).int()},
    "swiglu": {"x": ones(2, 4)},
    "paged.attention": {"q": ones(2, 4, 8), "k_pages": ones(3, 16, 2, 8), "v_pages": ones(3, 16, 2, 8)} | BATCH,
    "paged.select_topk": {"q": ones(2, 4, 8), "index_pages": ones(3, 16, 8), "weights": ones(2, 4), "topk": 2} | BATCH,
    "paged.sparse_mla": {
        "q": ones(2, 4, 8),
        "latent_pages": ones(3, 16, 8),
        "slots": ones(2, 1, 6).int(),
        "scale": 1.0,
        "value_dim": 4,
    },
    "paged.write_index_keys": {"index_pages": ones(3, 16, 8), "k": ones(2, 8), "slots": tensor([0, 1])},
    "paged.write_latents": {"latent_pages": ones(3, 16, 8), "kv": ones(2, 8), "slots": tensor([0, 1])},
}
CASES = {
    "attention": [
        ({"q": [1.0]}, TypeError, "q must be a tensor, got list"),
        ({"q": ones(6, 8)}, ValueError, r"q must have shape \[tokens, heads, dim\], got \[6, 8\]"),
        ({"q": ones(6, 4, 8).long()}, TypeError, "q must have dtype .* got torch.int64"),
        ({"q": ones(6, 3, 8)}, ValueError, "multiple of k's 2 heads, got 3"),
        ({"q": ones(6, 0, 8)}, ValueError, "q must have a positive size on axis 1"),
        ({"k": ones(6, 2, 8).half()}, TypeError, "k must have dtype torch.float32, got torch.float16"),
        ({"k": ones(6, 2, 8, device="meta")}, ValueError, "k must be on device cpu, got meta"),
        ({"k": ones(6, 2, 9)}, ValueError, r"k must have shape \[tokens, heads, 8\]"),
        ({"v": ones(5, 2, 8)}, ValueError, r"v must have shape \[6, 2, dim\]"),
        ({"sink": ones(3)}, ValueError, r"sink must have shape \[4\], got \[3\]"),
        ({"cu_seqlens_q": tensor([0.0, 6.0])}, TypeError, "cu_seqlens_q must have dtype"),
        ({"cu_seqlens_q": tensor([-1, 6])}, ValueError, r"cu_seqlens_q\[0\] = -1 is negative"),
        ({"cu_seqlens_q": tensor([0, 4, 3])}, ValueError, r"cu_seqlens_q\[2\] = 3 is decreasing"),
        ({"cu_seqlens_q": tensor([0, 7])}, ValueError, r"cu_seqlens_q\[1\] = 7 is past the end"),
        ({"cu_seqlens_q": tensor([0, 6]), "cu_seqlens_k": tensor([0, 1, 6])}, ValueError, "cu_seqlens_k must have"),
        ({"cu_seqlens_k": tensor([0, 6])}, ValueError, "cu_seqlens_k needs cu_seqlens_q"),
        ({"key_spans": tensor([[0, 6]])}, ValueError, "key_spans needs a padded k"),
        (PADDED | {"key_spans": tensor([[4, 2]])}, ValueError, r"key_spans\[0, 1\] = 2 is decreasing"),
        (PADDED | {"cu_seqlens_q": tensor([0, 2, 6])}, ValueError, "2 sequences, got 1"),
        (PADDED | {"cu_seqlens_k": tensor([0, 6])}, ValueError, "takes key_spans"),
        ({"window": 3}, TypeError, "window must be None or a"),
        ({"window": (-2, 0)}, ValueError, r"window\[0\] must be an int of at least -1, got -2"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"softcap": "30"}, TypeError, "softcap must be a number"),
        ({"causal": "no"}, TypeError, "causal must be a bool"),
        ({"query_chunk_size": 0}, ValueError, "query_chunk_size must be a positive int, got 0"),
        ({"query_chunk_size": True}, TypeError, "query_chunk_size must be an int, got bool"),
        ({"query_chunk_size": 2.0, "backend": "triton"}, TypeError, "query_chunk_size must be an int, got float"),
    ],
    "plan_ranges": [
        ({"q_ranges": [[0, 6]]}, TypeError, "q_ranges must be a tensor, got list"),
        ({"q_ranges": ones(1, 2)}, TypeError, "q_ranges must have dtype"),
        ({"k_ranges": ones(2, 2).int()}, ValueError, r"k_ranges must have shape \[1, 2\], got \[2, 2\]"),
        ({"q_ranges": tensor([[4, 2]])}, ValueError, r"q_ranges\[0\] = \[4, 2\] is reversed"),
        ({"q_ranges": tensor([[-1, 2]])}, ValueError, r"q_ranges\[0\] = \[-1, 2\] is out of bounds"),
        ({"k_ranges": tensor([[0, 7]])}, ValueError, r"within 0..6, but k_ranges\[0\] = \[0, 7\] is out of bounds"),
        ({"query_len": 6.0}, TypeError, "query_len must be an int"),
        ({"key_len": 2**30}, ValueError, "key_len must be below"),
    ],
    "range_attention": [
        ({"plan": None}, TypeError, "plan must come from plan_ranges, got NoneType"),
        ({"q": ones(5, 4, 8)}, ValueError, "plan must be for 5 queries and 6 keys, got 6 and 6"),
        ({"plan": PLAN.to("meta")}, ValueError, "plan must be on device cpu, got meta"),
        (PADDED, ValueError, r"k must have shape \[tokens, heads, dim\]"),
        ({"query_chunk_size": 0}, ValueError, "query_chunk_size must be a positive int"),
    ],
    "select_topk": [
        ({"k": ones(5, 1, 8)}, ValueError, r"k must have shape \[keys, 8\]"),
        ({"weights": ones(3, 1)}, ValueError, r"weights must have shape \[3, 2\]"),
        ({"starts": ones(3)}, TypeError, "starts must have dtype"),
        ({"ends": tensor([5])}, ValueError, r"ends must have shape \[3\]"),
        ({"k_scale": ones(4)}, ValueError, r"k_scale must have shape \[5\]"),
        ({"topk": 0}, ValueError, "topk must be a positive int"),
        ({"scale": -1.0}, ValueError, "scale must be positive"),
        ({"query_chunk_size": -1}, ValueError, "query_chunk_size must be a positive int"),
        ({"workspace_bytes": 1e9}, TypeError, "workspace_bytes must be an int"),
    ],
    "causal_ranges": [
        ({"cu_seqlens": tensor([3, 1])}, ValueError, "is decreasing"),
        ({"cu_seqlens": tensor([], dtype=torch.int32)}, ValueError, r"cu_seqlens must have shape \[sequences \+ 1\]"),
        ({"query_offset": -1}, ValueError, "query_offset must be an int of at least 0"),
        ({"query_offset": 2**31}, ValueError, "must fit int32"),
    ],
    "sparse_mla": [
        ({"q": ones(3, 3, 8)}, ValueError, "multiple of kv's 2 groups, got 3"),
        ({"kv": ones(5, 8)}, ValueError, r"kv must have shape \[keys, groups, 8\], got \[5, 8\]"),
        ({"kv": ones(5, 0, 8)}, ValueError, "kv must have a positive size on axis 1"),
        ({"kv": ones(5, 2, 8).half()}, TypeError, "kv must have dtype torch.float32, got torch.float16"),
        ({"indices": ones(3, 2, 6)}, TypeError, "indices must have dtype"),
        ({"indices": ones(3, 1, 6).int()}, ValueError, r"indices must have shape \[3, 2, ids\]"),
        ({"indices": ones(3, 2, 6, device="meta").int()}, ValueError, "indices must be on device cpu, got meta"),
        ({"value_dim": 0}, ValueError, "value_dim must be a positive int, got 0"),
        ({"value_dim": 9}, ValueError, "value_dim must be at most kv's dim 8, got 9"),
        ({"scale": None}, TypeError, "scale must be a number"),
        ({"sink": ones(2)}, ValueError, r"sink must have shape \[4\], got \[2\]"),
        ({"deterministic": 1}, TypeError, "deterministic must be a bool"),
    ],
    "sparse_attention": [
        ({"q": ones(6, 3, 8)}, ValueError, "multiple of k's 2 groups, got 3"),
        ({"k": ones(6, 2, 9)}, ValueError, r"k must have shape \[keys, groups, 8\], got \[6, 2, 9\]"),
        ({"v": ones(5, 2, 8)}, ValueError, r"v must have shape \[6, 2, value dim\], got \[5, 2, 8\]"),
        ({"v": ones(6, 2, 0)}, ValueError, "v must have a positive size on axis 2"),
        ({"indices": ones(6, 4, 3).int()}, ValueError, "indices must have size 1 or k's 2 groups on axis 1"),
        ({"ends": tensor([6])}, ValueError, r"ends must have shape \[6\], got \[1\]"),
        ({"block_size": 0}, ValueError, "block_size must be a positive int, got 0"),
        ({"block_size": True}, TypeError, "block_size must be an int, got bool"),
        ({"backend": "hopper"}, ValueError, "it has no such kernels"),
    ],
    "swiglu": [
        ({"x": ones(2, 5)}, ValueError, r"even last size, got \[2, 5\]"),
        ({"x": ones(())}, ValueError, "x must have shape"),
        ({"limit": -7.0}, ValueError, "limit must be positive"),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype must be"),
    ],
    "paged.attention": [
        *WRONG_BATCHES,
        ({"k_pages": ones(3, 8, 2, 8)}, ValueError, "k_pages must have a page size that is a power of two from 16"),
        ({"k_pages": ones(3, 48, 2, 8)}, ValueError, "k_pages must have a page size .* got 48"),
        ({"k_pages": ones(1, 16, 2, 8).expand(2**27, -1, -1, -1)}, ValueError, "k_pages must have at most .* slots"),
        ({"k_pages": ones(3, 16, 2, 8).byte()}, TypeError, "k_pages must have dtype torch.float32, got torch.uint8"),
        ({"v_pages": ones(2, 16, 2, 8)}, ValueError, r"v_pages must have shape \[3, 16, 2, dim\]"),
        ({"q": ones(2, 3, 8)}, ValueError, "multiple of k_pages's 2 heads, got 3"),
        ({"window": (-2, 0)}, ValueError, r"window\[0\] must be an int of at least -1"),
    ],
    "paged.select_topk": [
        *WRONG_BATCHES,
        ({"index_pages": ones(3, 16, 9)}, ValueError, r"index_pages must have shape \[pages, page size, 8\]"),
        ({"index_pages": INDEX_BYTES}, ValueError, "q must have a last size of 128 for uint8 index_pages, got 8"),
        (IN_FP8 | {"index_pages": LATENT_BYTES}, ValueError, r"index_pages must have shape \[.*, 132\]"),
        (IN_FP8 | {"q": ones(2, 4, 128)}, TypeError, "q must have dtype torch.float8_e4m3fn for uint8 index_pages"),
        (IN_FP8 | {"k_scale": ones(3, 16)}, ValueError, "k_scale must be None for uint8 index_pages"),
        ({"k_scale": ones(48)}, ValueError, r"k_scale must have shape \[3, 16\], got \[48\]"),
        ({"block_table": tensor([[0]]).expand(2, 2**26)}, ValueError, "block_table must have room for at most"),
        ({"topk": 0}, ValueError, "topk must be a positive int"),
    ],
    "paged.sparse_mla": [
        ({"latent_pages": LATENT_BYTES}, ValueError, "q must have a last size of 576 for uint8 latent_pages, got 8"),
        ({"latent_pages": INDEX_BYTES}, ValueError, r"latent_pages must have shape \[pages, page size, 656\]"),
        ({"slots": ones(2, 2, 6).int()}, ValueError, r"slots must have shape \[2, 1, slots\]"),
        ({"value_dim": 9}, ValueError, "value_dim must be at most"),
        (
            {"q": ones(2, 4, 576), "latent_pages": LATENT_BYTES, "backend": "triton", "value_dim": 576},
            ValueError,
            "cannot run on backend='triton': kernels take value_dim up to 512",
        ),
    ],
    "paged.write_index_keys": [
        ({"index_pages": INDEX_BYTES}, ValueError, "k must have a last size of 128 for uint8 index_pages, got 8"),
        ({"index_pages": ones(3, 16, 8).half()}, TypeError, "index_pages must have dtype torch.float32 or torch.uint8"),
        ({"slots": tensor([0])}, ValueError, r"slots must have shape \[2\], got \[1\]"),
        ({"rotate": None}, TypeError, "rotate must be a bool"),
    ],
    "paged.write_latents": [
        ({"latent_pages": LATENT_BYTES}, ValueError, "kv must have a last size of 576 for uint8 latent_pages, got 8"),
        ({"latent_pages": ones(3, 16, 8).requires_grad_()}, ValueError, "latent_pages must not require gradients"),
        ({"latent_pages": ones(16, 8).expand(3, 16, 8)}, ValueError, "latent_pages must have memory for every slot"),
    ],
}
for name in ("attention", "select_topk", "sparse_mla", "sparse_attention", "paged.sparse_mla"):
    CASES[name].append(WRONG_BATCHES[-1])


@pytest.mark.parametrize(
    ("operator", "change", "error", "message"), [(name, *case) for name, cases in CASES.items() for case in cases]
)
def test_bad_argument(operator, change, error, message):
    with pytest.raises(error, match=message):
        attrgetter(operator)(longspan)(**VALID[operator] | change)


@every_example
@pytest.mark.parametrize("backend", ["reference", "triton", "hopper"])
def test_each_tensor_of_a_wrong_type_dtype_shape_or_device_is_named(example, backend):
    call = Call(example, Site(backend, "cpu"))
    inputs = call.inputs()
    for place, (name, x) in enumerate(inputs.items()):
        wrong = [
            (x.float().numpy(), TypeError, "a tensor, got ndarray"),
            (x.bool(), TypeError, "dtype .* got torch.bool"),
            (x.new_ones(1, 1, 1, 1, 1), ValueError, r"shape .* got \[1, 1, 1, 1, 1\]"),
        ]
        if place > 0:  # the first tensor sets the device
            wrong.append((x.to("meta"), ValueError, "device cpu.* got meta"))
        for value, error, message in wrong:
            with pytest.raises(error, match=f"^{'plan' if name in PLAN_TENSORS else name} must .*{message}"):
                call.run(**inputs | {name: value})
