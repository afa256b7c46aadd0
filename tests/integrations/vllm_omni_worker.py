"""vLLM-Omni's diffusion worker on a CPU: `python -m tests.integrations.vllm_omni_worker FOLDER`.

It starts up as the server does and spawns the host's worker function; both load the plugins. A small MAGI-2 then
runs in place of the GPU worker proper, and `FOLDER/report.json` gets its output and the operators that ran.
"""

import json
import multiprocessing
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.integrations.watch import watch_calls


def small_magi2():
    """A dense layer and an expert layer; and two sequences that mix video, audio and text."""
    from vllm_omni.diffusion.models.magi2 import attention, configuration_magi2, modeling_magi2

    experts = configuration_magi2.Magi2MoEConfig(2, 4, 2, 16, 16, 16, layers=(1,))
    config = configuration_magi2.Magi2PreviewConfig(
        num_layers=2, hidden_size=64, head_dim=16, num_query_groups=2, video_in_channels=8, audio_in_channels=8,
        text_in_channels=8, multimodal_layers=(0,), params_dtype=torch.float32, moe=experts,
    )  # fmt: skip
    torch.manual_seed(0)
    model = modeling_magi2.Magi2PreviewTransformer(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    offsets = torch.tensor([0, 13, 40], dtype=torch.int32)
    coordinates = torch.cat([torch.randint(4, (40, 3)), torch.full((40, 6), 4)], 1).float()
    return model, (torch.randn(40, 8), coordinates, torch.randint(3, (40,)), attention.VarlenHandler(offsets, offsets))


def work(folder):
    from vllm_omni.diffusion.worker import diffusion_worker

    def serve(*_, **__):
        model, inputs = small_magi2()
        with torch.no_grad(), watch_calls() as called:
            output = model(*inputs)
        (folder / "report.json").write_text(json.dumps({"results": output.tolist(), "called": sorted(called)}))
        sys.exit()

    worker_main, diffusion_worker.WorkerProc = diffusion_worker.WorkerProc.worker_main, serve
    alone = SimpleNamespace(enable_expert_parallel=False, use_hsdp=False, hsdp_replicate_size=1)
    worker_main(0, SimpleNamespace(parallel_config=alone), pipe_writer=None, broadcast_handle=None, wake_event=None)


def main(folder):
    from vllm.logger import configure_logging_from_args
    from vllm_omni.engine.stage_init_utils import prepare_engine_environment

    configure_logging_from_args(SimpleNamespace())
    prepare_engine_environment()
    worker = multiprocessing.get_context("spawn").Process(target=work, args=(folder,))
    worker.start()
    worker.join()
    return worker.exitcode


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
