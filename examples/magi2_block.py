"""A MAGI-2 block, forward and backward: gated packed attention with sinks, then a SwiGLU7 MLP.

    python examples/magi2_block.py [--tokens N] [--sequences N] [--steps N]

On a GPU it has the released model's sizes and 57,344 tokens; on a CPU it is small. The weights are random. It leaves
out what does not touch these operators: rotary positions, per-modality weights and hyper-connections.
"""

import argparse
import time

import torch
from torch import Tensor, nn

import longspan
from longspan.core.memory import peak_bytes


class Block(nn.Module):
    def __init__(self, heads: int, head_dim: int, mlp_width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.heads, self.hidden = heads, heads * head_dim
        self.attention_norm = nn.RMSNorm(self.hidden, eps=1e-6, dtype=dtype)
        self.qkv = nn.Linear(self.hidden, 3 * self.hidden, bias=False, dtype=dtype)
        self.q_norm = nn.RMSNorm(head_dim, eps=1e-6, dtype=dtype)
        self.k_norm = nn.RMSNorm(head_dim, eps=1e-6, dtype=dtype)
        self.sink = nn.Parameter(torch.zeros(1, heads, dtype=torch.float32))
        self.head_gate = nn.Linear(self.hidden, heads, bias=False, dtype=dtype)
        self.output = nn.Linear(self.hidden, self.hidden, bias=False, dtype=dtype)
        self.mlp = nn.Sequential(
            nn.RMSNorm(self.hidden, eps=1e-6, dtype=dtype),
            nn.Linear(self.hidden, 2 * mlp_width, bias=False, dtype=dtype),
            longspan.nn.SwiGLU7(),
            nn.Linear(mlp_width, self.hidden, bias=False, dtype=dtype),
        )

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = self.qkv(normed).unflatten(1, (3, self.heads, -1)).unbind(1)
        attended = longspan.attention(self.q_norm(q), self.k_norm(k), v, cu_seqlens_q=offsets, sink=self.sink)
        x = x + self.output((attended * self.head_gate(normed).sigmoid()[..., None]).flatten(1))
        return x + self.mlp(x)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text}")
    return int(text)


def clock(device: torch.device) -> float:
    """Milliseconds, once the device has finished its work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return 1e3 * time.perf_counter()


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=positive, default=57_344 if on_gpu else 1024, help="in each sequence")
    parser.add_argument("--sequences", type=positive, default=1, help="guided sampling packs 2")
    parser.add_argument("--steps", type=positive, default=3)
    options = parser.parse_args()

    torch.manual_seed(0)
    device = torch.device("cuda" if on_gpu else "cpu")
    heads, head_dim, mlp_width, dtype = (24, 128, 8192, torch.bfloat16) if on_gpu else (4, 32, 256, torch.float32)
    block = Block(heads, head_dim, mlp_width, dtype).to(device)
    offsets = options.tokens * torch.arange(options.sequences + 1, device=device)
    x = torch.randn(options.sequences * options.tokens, block.hidden, device=device, dtype=dtype, requires_grad=True)
    print(
        f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, {dtype}: {options.sequences} x {options.tokens:,} "
        f"tokens, {heads} heads x {head_dim}, MLP width {mlp_width:,}"
    )

    def step() -> str:
        start = clock(device)
        loss = block(x, offsets).square().mean(dtype=torch.float32)
        middle = clock(device)
        gradients = torch.autograd.grad(loss, [x, *block.parameters()])
        end = clock(device)
        norm = torch.nn.utils.get_total_norm(gradients, error_if_nonfinite=True).item()
        times = f"forward {middle - start:.1f} ms, backward {end - middle:.1f} ms"
        return f"loss {loss.item():.4f}, gradient norm {norm:.4f}, {times}"

    print("Warming up; on a GPU this compiles the kernels", flush=True)
    _, peak = peak_bytes(step, device)
    for number in range(1, options.steps + 1):
        print(f"Step {number}/{options.steps}: {step()}", flush=True)
    print(f"Peak memory: {peak / 2**20:,.0f} MiB beyond the weights and input")


if __name__ == "__main__":
    main()
