"""The model families that `patch` takes, by `config.model_type`.

The tests build their models from this table, so a new entry is compared with the stock model straight away.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

NEWEST_TESTED = (5, 27)  # release of transformers


def installed_release() -> tuple[int, ...]:
    import transformers

    return tuple(map(int, re.findall(r"\d+", transformers.__version__)[:3]))


class Options(NamedTuple):
    """`patch`'s keywords, checked."""

    indexer_loss_weight: float = 0.0
    query_chunk_size: int | None = None
    fused_loss: bool = False
    indexer_stage: str = "sparse"
    context_group: Any = None  # a process group


def _unchanged(config: Any, logits: Tensor) -> Tensor:
    return logits


def _capped(config: Any, logits: Tensor) -> Tensor:
    cap = config.final_logit_softcapping
    return logits if cap is None else (logits / cap).tanh() * cap


@dataclass(frozen=True)
class Family:
    """What longspan must know about one family. The defaults describe Llama."""

    # Config settings, on top of `TINY`, for a tiny model that uses all that is special to the family.
    tiny: Mapping[str, Any] = field(default_factory=dict)
    module: str = ".dense"  # the module whose `patch_layers(model, options)` changes the model's layers
    sparse: bool = False  # whether it has indexers
    oldest: tuple[int, int] = (5, 16)  # the first release of transformers that its tests pass on
    # From this release on, a dense stock model begins a new document wherever `position_ids` jump.
    splits_at_jumps_from: tuple[int, ...] = (5, 16)
    llama_norm: bool = True  # whether its RMSNorm is Llama's, which `norms.py` replaces
    pipelines: bool = True  # whether transformers can run it in pipeline stages
    recurrent: bool = False  # whether some layers read a row's tokens in order: no packing then, and no context group
    final_logits: Callable[[Any, Tensor], Tensor] = _unchanged  # `(config, logits)`: what follows the model's head

    @property
    def has_own_code(self) -> bool:
        return self.module != Family.module


TINY = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 4096,
    "pad_token_id": None, "bos_token_id": None, "eos_token_id": None, "initializer_range": 0.2,
}  # fmt: skip
# torch.topk settles ties arbitrarily. With 16 index heads and no zero embedding, scores hardly ever tie.
_SPARSE = {
    "num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8,
    "v_head_dim": 20, "index_topk": 8, "index_n_heads": 16, "index_head_dim": 16, "first_k_dense_replace": 1,
    "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 16,
}  # fmt: skip
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_WINDOW: dict[str, Any] = {"sliding_window": 6}
_QWEN_WINDOW = _WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
_QWEN4 = {
    "layer_types": ["linear_attention", "indexed_attention"], "hc_count": 2, "hc_lowrank": 8,
    "indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 6,
    "indexer_compress_ratio": 3,
    "linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}  # fmt: skip
_QWEN4_EXPERTS = _QWEN4 | _EXPERTS | {
    "shared_expert_intermediate_size": 16, "eos_token_id": 0,
    "ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 1,
}  # fmt: skip
_FINAL_CAP = {"final_logit_softcapping": 2.0}
_DEEPSEEK_V4 = _WINDOW | {
    "num_hidden_layers": 3, "num_key_value_heads": 1, "q_lora_rank": 16, "partial_rotary_factor": 0.5,
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "compress_rates": {"compressed_sparse_attention": 3, "heavily_compressed_attention": 5},
    "index_topk": 3, "index_n_heads": 16, "index_head_dim": 16, "o_groups": 2, "o_lora_rank": 8,
    "mlp_layer_types": ["moe"] * 3, "n_routed_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.5,
    "hc_mult": 2, "hc_sinkhorn_iters": 2, "rope_parameters": _YARN,
}  # fmt: skip

FAMILIES = {
    "glm_moe_dsa": Family(
        _SPARSE | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
        module=".glm_moe_dsa",
        sparse=True,
        pipelines=False,
        oldest=(5, 26),
    ),
    "deepseek_v32": Family(
        _SPARSE | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
        module=".deepseek_v32",
        sparse=True,
        oldest=(5, 26),
    ),
    **{
        f"{name}_text": Family(
            tiny, module=f".{name}", sparse=True, oldest=(5, 27), llama_norm=False, pipelines=False, recurrent=True
        )
        for name, tiny in (("qwen4", _QWEN4), ("qwen4_moe", _QWEN4_EXPERTS), ("qwen4_exp", _QWEN4_EXPERTS))
    },
    "deepseek_v4": Family(
        _DEEPSEEK_V4, module=".deepseek_v4", sparse=True, pipelines=False, llama_norm=False, oldest=(5, 27)
    ),
    "gpt_oss": Family(
        _WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.5, "rope_parameters": _YARN},
        module=".gpt_oss",
        splits_at_jumps_from=(5, 27, 1),
        llama_norm=False,
    ),
    "llama": Family(),
    "mistral": Family(_WINDOW),
    "mixtral": Family(_WINDOW),
    "qwen2": Family(_QWEN_WINDOW),
    "qwen2_moe": Family(_EXPERTS | _QWEN_WINDOW | {"shared_expert_intermediate_size": 16}),
    "qwen3": Family(_QWEN_WINDOW),
    "qwen3_moe": Family(_EXPERTS),
    "gemma": Family(llama_norm=False),
    "gemma2": Family(
        _WINDOW | _FINAL_CAP | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
        llama_norm=False,
        final_logits=_capped,
    ),
    "gemma3_text": Family(
        _WINDOW | _FINAL_CAP | {"layer_types": ["sliding_attention", "full_attention"]},
        llama_norm=False,
        final_logits=_capped,
    ),
    "phi3": Family(_WINDOW),
    "olmo2": Family(llama_norm=False),
    "granite": Family(
        {"attention_multiplier": 0.4, "logits_scaling": 3.0},
        final_logits=lambda config, logits: logits / config.logits_scaling,
    ),
    "smollm3": Family(),
    "glm4": Family(),
    "cohere": Family(llama_norm=False, final_logits=lambda config, logits: logits * config.logit_scale),
}
