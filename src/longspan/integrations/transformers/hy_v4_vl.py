"""HY-V4-VL: HY-V4's layers, with positions in time, height and width."""

from torch import nn
from transformers.models.hy_v4_vl import modeling_hy_v4_vl as stock

from longspan.integrations.transformers.dsa import patch_sparse_layers
from longspan.integrations.transformers.families import Options
from longspan.integrations.transformers.hy_v4 import ClampedExperts, GatedAttention, LayerOfStreams


class HYV4VLAttention(GatedAttention, stock.HYV4VLAttention):
    pass


class HYV4VLDecoderLayer(LayerOfStreams, stock.HYV4VLDecoderLayer):
    pass


class HYV4VLExperts(ClampedExperts, stock.HYV4VLExperts):
    pass


def patch_layers(model: nn.Module, options: Options) -> None:
    patch_sparse_layers(model, options, HYV4VLAttention, HYV4VLDecoderLayer, HYV4VLExperts)
