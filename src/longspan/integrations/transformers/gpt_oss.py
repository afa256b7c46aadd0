"""GPT-OSS: dense attention with sinks and windows, and `swiglu7` in the experts."""

from torch import Tensor, nn
from transformers.models.gpt_oss import modeling_gpt_oss as stock

from longspan.integrations.transformers import dense
from longspan.integrations.transformers.families import Options
from longspan.integrations.transformers.surgery import replace_classes
from longspan.ops.swiglu.api import swiglu7


class GptOssExperts(stock.GptOssExperts):
    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        return swiglu7(gate_up, self.alpha, self.limit)


def patch_layers(model: nn.Module, options: Options) -> None:
    replace_classes(model, GptOssExperts)
    dense.patch_layers(model, options)
