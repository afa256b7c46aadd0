"""Patching a model with DeepSeek Sparse Attention (DSA), given its family's two layer classes."""

from typing import Any

from longspan.integrations.transformers import dsa_layout
from longspan.integrations.transformers.dsa_attention import SparseAttention
from longspan.integrations.transformers.dsa_loss import SparseDecoderLayer
from longspan.integrations.transformers.families import Options
from longspan.integrations.transformers.surgery import replace_classes, run_first


def patch_sparse_layers(
    model: Any, options: Options, attention: type[SparseAttention], decoder_layer: type[SparseDecoderLayer]
) -> None:
    """The two classes must keep transformers' names, since sharding policies find layers by class name."""
    replace_classes(model, attention, decoder_layer)
    for module in model.modules():
        if isinstance(module, attention):
            module.query_chunk_size = options.query_chunk_size
    run_first(model.base_model, dsa_layout.replace_mask)
    model.base_model.indexer_loss_weight, model.base_model.trainer_step = options.indexer_loss_weight, None
    if options.indexer_loss_weight:
        from longspan.integrations.transformers.trainer import follow_trainers  # importing Trainer takes seconds

        follow_trainers()
