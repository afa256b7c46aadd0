"""Train one DSA layer with context parallelism and FSDP2, then check the losses against one process's.

    torchrun --standalone --nproc-per-node 2 examples/train_dsa_parallel.py

On GPUs it uses NCCL and bfloat16; on CPUs, gloo, float32 and a smaller layer.
"""

import argparse
import sys
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

import longspan
from longspan import parallel


class Config(NamedTuple):
    tokens: int
    width: int
    heads: int
    dim: int
    value_dim: int
    index_heads: int
    index_dim: int
    topk: int
    dtype: torch.dtype
    tolerance: float  # relative, between the two runs' losses


CONFIGS = {
    "cpu": Config(509, 32, 4, 24, 16, 4, 16, 16, torch.float32, 1e-4),
    "cuda": Config(8191, 256, 16, 576, 512, 8, 128, 256, torch.bfloat16, 1e-2),
}
VOCABULARY = 64


class Model(nn.Module):
    """An embedding, one layer of sparse attention with its indexer, and a head that predicts the next token."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(VOCABULARY, config.width)
        self.position = nn.Linear(config.width, config.width)
        self.attention = nn.Linear(config.width, (config.heads + 1) * config.dim)
        self.indexer = nn.Linear(config.width, (config.index_heads + 1) * config.index_dim + config.index_heads)
        self.sink = nn.Parameter(torch.zeros(config.heads))
        self.output = nn.Linear(config.heads * config.value_dim, config.width)
        self.head = nn.Linear(config.width, VOCABULARY)

    def forward(
        self, tokens: Tensor, starts: Tensor, ends: Tensor, sharding: parallel.Sharding | None
    ) -> tuple[Tensor, Tensor]:
        """Logits and the indexer's loss, for this rank's rows. With no sharding, for all the rows."""
        config = self.config
        select_topk, sparse_mla, indexer_loss = (
            getattr(longspan, name) if sharding is None else partial(getattr(parallel, name), sharding=sharding)
            for name in ("select_topk", "sparse_mla", "indexer_loss")
        )
        frequencies = torch.logspace(0, -4, config.width, device=tokens.device)
        x = self.embedding(tokens) + self.position(((ends - starts)[:, None] * frequencies).sin())

        q, kv = self.attention(x).unflatten(1, (-1, config.dim)).split([config.heads, 1], 1)
        # The indexer learns from its own loss alone, so its input is detached.
        sizes = [config.index_heads * config.index_dim, config.index_dim, config.index_heads]
        index_q, index_k, weights = self.indexer(x.detach()).split(sizes, 1)
        index = (index_q.unflatten(1, (config.index_heads, -1)), index_k, weights)

        scale = config.dim**-0.5
        ids = select_topk(*index, starts, ends, config.topk)
        out, lse = sparse_mla(q, kv, ids, scale=scale, value_dim=config.value_dim, sink=self.sink, return_lse=True)
        return self.head(x + self.output(out.flatten(1))), indexer_loss(
            *index, q, kv, scale=scale, indices=ids, lse=lse
        )


def batch(step: int, tokens: int) -> tuple[Tensor, Tensor]:
    """The offsets of four documents, and a text that counts up in steps of 1 or 2. Every rank draws the same."""
    generator = torch.Generator().manual_seed(step)
    cuts = torch.randint(tokens, (3,), generator=generator).sort().values
    text = torch.randint(1, 3, (tokens + 1,), generator=generator).cumsum(0) % VOCABULARY
    return torch.tensor([0, *cuts, tokens]), text


def train(device: str, steps: int, mesh: DeviceMesh | None) -> Tensor:
    """Each step's language loss and indexer loss, as means over all tokens. With no mesh, this process trains alone."""
    config, ranks = CONFIGS[device], 1 if mesh is None else mesh.size()
    torch.manual_seed(0)
    model = Model(config).to(device)
    if mesh is not None:
        fully_shard(model, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    history = []
    for step in range(steps):
        offsets, text = batch(step, config.tokens)
        rows = [x.to(device) for x in (text[1:], text[:-1], *longspan.causal_ranges(offsets, config.tokens))]
        sharding = None if mesh is None else parallel.Sharding.balanced(offsets, mesh)
        targets, *inputs = rows if sharding is None else map(sharding.split, rows)
        with torch.autocast(device, config.dtype, enabled=config.dtype != torch.float32):
            logits, divergence = model(*inputs, sharding)
        language = nn.functional.cross_entropy(logits.float(), targets, reduction="sum")
        losses = torch.stack([language, divergence.sum()]) / config.tokens
        (losses.sum() * ranks).backward()  # FSDP averages the ranks' gradients, and these are parts of a sum
        optimizer.step()
        optimizer.zero_grad()

        history.append(losses.detach().clone())
        if mesh is not None:
            dist.all_reduce(history[-1], group=mesh.get_group())
        if dist.get_rank() == 0:
            who = "one process" if mesh is None else f"{ranks} sharded"
            language, divergence = history[-1].tolist()
            print(f"{who}, step {step + 1}/{steps}: language {language:.6f}, indexer {divergence:.6f}", flush=True)
    return torch.stack(history)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--device", choices=CONFIGS, default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be positive, got {options.steps}")
    if not dist.is_torchelastic_launched():
        parser.error("start this with torchrun; see --help")

    if options.device == "cuda":
        if dist.get_node_local_rank() >= torch.cuda.device_count():
            parser.error(f"each process needs its own GPU, and there are {torch.cuda.device_count()}; try --device cpu")
        torch.cuda.set_device(dist.get_node_local_rank())
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    sharded = train(options.device, options.steps, init_device_mesh(options.device, (dist.get_world_size(),)))
    matches = True
    if dist.get_rank() == 0:
        difference = float((sharded / train(options.device, options.steps, None) - 1).abs().max())
        matches = difference <= CONFIGS[options.device].tolerance
        print(f"The losses {'match' if matches else 'DIFFER'}: the largest relative difference is {difference:.1e}.")
    dist.barrier()  # a rank that exits while gloo is still releasing its last tensors can abort
    dist.destroy_process_group()
    return 0 if matches else 1


if __name__ == "__main__":
    sys.exit(main())
