"""xtuner's training command on a CPU: `python -m tests.integrations.xtuner_trainer FOLDER`.

It trains as `FOLDER/config.py` says, and writes `FOLDER/report.json`: each step's loss and gradient norm, and
the operators that ran.
"""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.integrations.watch import watch_calls


def small_glm(folder):
    """A GLM-5.2 of three layers. The second reuses the first's ids, and the third has experts."""
    from xtuner.v1.config import AdamWConfig, FSDPConfig, LRConfig
    from xtuner.v1.datasets import OpenaiTokenizeFunctionConfig
    from xtuner.v1.datasets.config import DataloaderConfig, DatasetConfig
    from xtuner.v1.model.moe.glm52 import DSAMLAConfig, Glm52MoEConfig
    from xtuner.v1.train import TrainerConfig

    folder = Path(folder)
    chats = [
        [{"role": "user", "content": f"{n} squared?"}, {"role": "assistant", "content": f"{n**2}"}] for n in range(40)
    ]
    (folder / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    data = {
        "dataset": DatasetConfig(name="chats", anno_path=folder / "chats.jsonl"),
        "tokenize_fn": OpenaiTokenizeFunctionConfig(chat_template="qwen3"),
    }
    attention = DSAMLAConfig(
        num_attention_heads=4, head_dim=4, q_lora_rank=32, kv_lora_rank=16, qk_nope_head_dim=8, qk_rope_head_dim=4,
        v_head_dim=8, index_n_heads=32, index_head_dim=8, index_topk=16, indexer_types=["full", "shared", "full"],
    )  # fmt: skip
    model = Glm52MoEConfig(
        vocab_size=272, pad_token_id=258, eos_token_id=257, hidden_size=64, intermediate_size=64, num_hidden_layers=3,
        first_k_dense_replace=2, n_routed_experts=2, num_experts_per_tok=2, moe_intermediate_size=16,
        attention=attention, compile_cfg=False,
    )  # fmt: skip
    return TrainerConfig(
        model_cfg=model,
        dataloader_cfg=DataloaderConfig(dataset_config_list=[data], pack_max_length=256, pack_workers=1),
        fsdp_cfg=FSDPConfig(param_dtype=torch.float32, reduce_dtype=torch.float32, torch_compile=False),
        optim_cfg=AdamWConfig(lr=1e-2),
        lr_cfg=LRConfig(),
        global_batch_size=1,
        total_step=3,
        work_dir=folder / "work",
        debug_skip_save=True,
        dist_backend="gloo",
    )


def pose_as_an_accelerator():
    """The trainer takes one for granted."""
    torch.accelerator.current_accelerator = lambda check_available=False: None if check_available else "cpu"
    torch.accelerator.set_device_index = lambda index: None
    torch.cuda.Stream = torch.cpu.Stream
    histc = torch.histc
    torch.histc = lambda x, *args, **options: histc(x.float(), *args, **options).to(x.dtype)
    for name in ("empty_cache", "reset_peak_memory_stats", "max_memory_allocated", "max_memory_reserved"):
        setattr(torch.cpu, name, lambda: 0)


def supply_expert_kernels():
    """xtuner has none for a CPU."""
    from xtuner.v1.module.dispatcher import base
    from xtuner.v1.module.grouped_linear import moe_group_linear

    def by_expert(x, experts):
        order = experts.flatten().argsort(stable=True)
        return x[order // experts.shape[1]], order

    def by_token(input_act, row_id_map, probs):
        return (input_act[row_id_map.argsort()].unflatten(0, probs.shape) * probs[..., None]).sum(1)

    def project(x, weights, counts):
        return torch.cat([rows @ weight.T for rows, weight in zip(x.split(counts.tolist()), weights, strict=True)])

    base.permute, base.unpermute, moe_group_linear.group_gemm = by_expert, by_token, project


def main(folder):
    from xtuner.v1.train import Trainer
    from xtuner.v1.train.cli import sft

    pose_as_an_accelerator()
    supply_expert_kernels()
    steps, log_step = [], Trainer._log_step

    def record(trainer, train_step_info, grad_norm, **others):
        steps.append([float(train_step_info["total_loss"]), grad_norm])
        log_step(trainer, train_step_info=train_step_info, grad_norm=grad_norm, **others)

    Trainer._log_step = record
    os.environ |= {"LOCAL_RANK": "0", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=0, world_size=1)
    with watch_calls() as called:
        sft.main(config=folder / "config.py")
    (folder / "report.json").write_text(json.dumps({"results": steps, "called": sorted(called)}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
