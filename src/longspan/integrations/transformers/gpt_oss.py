"""GPT-OSS: Llama-style attention, which carries its sinks and window, and SwiGLU7 in the experts."""

from torch import Tensor, nn
from transformers.models.gpt_oss import modeling_gpt_oss as stock

from longspan.integrations.transformers import llama
from longspan.integrations.transformers.surgery import replace_classes
from longspan.ops.swiglu.api import swiglu7


class GptOssExperts(stock.GptOssExperts):
    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        return swiglu7(gate_up, self.alpha, self.limit)


def install(model: nn.Module) -> None:
    replace_classes(model, GptOssExperts)
    llama.install(model)
