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
    batch_invariant: bool = False


def _unchanged(config: Any, logits: Tensor) -> Tensor:
    return logits


def _capped(config: Any, logits: Tensor) -> Tensor:
    cap = config.final_logit_softcapping
    return logits if cap is None else (logits / cap).tanh() * cap


def _scaled_down(config: Any, logits: Tensor) -> Tensor:
    return logits / config.logits_scaling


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
    pipelines: bool = True  # whether it runs in transformers' pipeline stages
    recurrent: bool = False  # whether some layers read a row's tokens in order: no packing then, and no context group
    final_logits: Callable[[Any, Tensor], Tensor] = _unchanged  # `(config, logits)`: what follows the model's head
    # For a multimodal family: the tiny model's settings beside `text_config`, which gets `tiny`.
    towers: Mapping[str, Any] | None = None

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
_MLA = {name: x for name, x in _SPARSE.items() if not name.startswith("index_")} | {"head_dim": 8}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_FULL_THEN_WINDOW = _WINDOW | {"layer_types": ["full_attention", "sliding_attention"]}
_GRANITE_SWA = _FULL_THEN_WINDOW | {"attention_multiplier": 0.4, "logits_scaling": 3.0, "layer_rope_theta": [0, 100]}
_HY_V4 = _SPARSE | {"indexer_types": ["full", "shared"], "hc_mult": 2, "swiglu_limit": 1.5}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION = _TOWER | {"patch_size": 2}
_QWEN4_VISION = _VISION | {"hidden_size": 24, "out_hidden_size": 32, "num_position_embeddings": 16}
_DOTS3_WINDOW = {
    "swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_q_lora_rank": 8, "swa_kv_lora_rank": 24,
    "swa_head_dim": 24, "swa_qk_nope_head_dim": 16, "swa_v_head_dim": 8, "sliding_window": 6,
    "layer_types": ["indexed_attention", "sliding_attention"], "shared_experts_intermediate_size": 16,
}  # fmt: skip
_DEEPSEEK_V4 = _WINDOW | {
    "num_hidden_layers": 3, "num_key_value_heads": 1, "q_lora_rank": 16, "partial_rotary_factor": 0.5,
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "compress_rates": {"compressed_sparse_attention": 3, "heavily_compressed_attention": 5},
    "index_topk": 3, "index_n_heads": 16, "index_head_dim": 16, "o_groups": 2, "o_lora_rank": 8,
    "mlp_layer_types": ["moe"] * 3, "n_routed_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.5,
    "hc_mult": 2, "hc_sinkhorn_iters": 2, "rope_parameters": _YARN,
}  # fmt: skip
_GLM5_NEXT = _SPARSE | {
    "num_hidden_layers": 3, "layer_types": ["linear_attention", "indexed_attention", "indexed_attention"],
    "indexer_types": ["full", "full", "shared"], "mlp_layer_types": ["dense", "sparse", "dense"],
    "qk_rope_head_dim": 0, "index_topk": 8, "index_kpool": 4, "linear_head_dim": 8, "linear_num_heads": 2,
    "hc_mult": 2, "hc_sinkhorn_iters": 2, "swiglu_limit": 1.5,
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
    "axk2": Family(_SPARSE | {"gated_norm_rank": 4}, module=".axk2", sparse=True, oldest=(5, 26)),
    "hy_v4": Family(_HY_V4, module=".hy_v4", sparse=True, pipelines=False, oldest=(5, 26)),
    "hy_v4_vl": Family(
        _HY_V4 | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}},
        module=".hy_v4_vl",
        sparse=True,
        pipelines=False,
        oldest=(5, 26),
        towers={"vision_config": _VISION | {"out_hidden_size": 32, "max_image_size": 8}, "image_token_id": 63},
    ),
    "mistral_large4": Family(
        _SPARSE
        | _FINAL_CAP
        | {"num_hidden_layers": 4, "no_rope_layers": [1, 0, 1, 0], "kv_source_layers": [0, 1, 0, 1]}
        | {"indexer_types": ["full", "shared", "shared", "full"], "first_k_dense_replace": 3, "rope_parameters": _YARN},
        module=".mistral_large4",
        sparse=True,
        pipelines=False,
        oldest=(5, 26),
        final_logits=_capped,
        towers={"vision_config": _VISION | {"model_type": "pixtral", "image_size": 16}, "image_token_index": 63},
    ),
    "dots3_note": Family(
        _SPARSE | _DOTS3_WINDOW,
        module=".dots3_note",
        sparse=True,
        pipelines=False,
        oldest=(5, 26),
        towers={
            "vision_config": _VISION | {"adapter_in_dim": 16, "adapter_out_dim": 32, "mlp_layer_types": ["dense"]},
            "audio_config": _TOWER | {"adapter_input_size": 16, "adapter_out_dim": 32, "downsample_hidden_size": 2},
            "image_token_id": 63,
        },
    ),
    "deepseek_v4": Family(
        _DEEPSEEK_V4, module=".deepseek_v4", sparse=True, pipelines=False, llama_norm=False, oldest=(5, 27)
    ),
    **{
        name: Family(
            tiny,
            module=f".{name}",
            sparse=True,
            pipelines=False,
            recurrent=True,
            llama_norm=False,
            oldest=(5, 27),
            towers={"vision_config": _QWEN4_VISION, "image_token_id": 63},
        )
        for name, tiny in (("qwen4", _QWEN4), ("qwen4_moe", _QWEN4_EXPERTS), ("qwen4_exp", _QWEN4_EXPERTS))
    },
    "glm5_next": Family(
        _GLM5_NEXT,
        module=".glm5_next",
        sparse=True,
        pipelines=False,
        recurrent=True,
        oldest=(5, 27),
        towers={
            "vision_config": _VISION | {"out_hidden_size": 32, "projection_intermediate_size": 16},
            "image_token_id": 63,
        },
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
    "granite": Family({"attention_multiplier": 0.4, "logits_scaling": 3.0}, final_logits=_scaled_down),
    "smollm3": Family(),
    "glm4": Family(),
    "cohere": Family(llama_norm=False, final_logits=lambda config, logits: logits * config.logit_scale),
    "deepseek_v3": Family(_MLA | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    "glm4_moe": Family(_ROUTED),
    "glm4_moe_lite": Family(_MLA),
    "mimo_v2_flash": Family(_ROUTED | _FULL_THEN_WINDOW | {"head_dim": 24, "v_head_dim": 16}),
    "granite_swa": Family(_GRANITE_SWA, final_logits=_scaled_down),
    "granitemoe_swa": Family(_GRANITE_SWA | {"num_local_experts": 4}, final_logits=_scaled_down),
    "flint": Family(
        _EXPERTS | _FULL_THEN_WINDOW | {"shared_expert_intermediate_size": 16, "mlp_only_layers": [0]},
        llama_norm=False,
        oldest=(5, 26),
    ),
    "vaultgemma": Family(
        _WINDOW | _FINAL_CAP | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
        llama_norm=False,
        final_logits=_capped,
    ),
}
# The families whose indexers longspan cannot compute, and why.
REFUSED = {
    "minimax_m3_vl": "each head of its indexer chooses blocks of keys by their best score",
    "kolibri1_1": "its indexer chooses in two stages, on keys rounded to four bits",
}


def family_name(config: Any) -> str:
    """A config's key in `FAMILIES`, if it has one. A multimodal family's text model goes by the family's name."""
    whole = config.model_type.removesuffix("_text")
    return whole if whole in FAMILIES and FAMILIES[whole].towers is not None else config.model_type


def family_of(config: Any) -> Family:
    return FAMILIES[family_name(config)]


def decoder_of(model: Any) -> Any:
    """The model that holds the layers: the base model, or a multimodal one's text model."""
    return getattr(model.base_model, "language_model", model.base_model)
