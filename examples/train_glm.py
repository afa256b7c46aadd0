"""Train a reduced GLM-5.2 on packed text: full size on a GPU, tiny on a CPU.

    python examples/train_glm.py                           # 16K tokens a step
    python examples/train_glm.py --tokens 131072 --steps 3
    python examples/train_glm.py --tokens 4096 --compare   # beside stock transformers

INDEXER_TOPK_QUERY_CHUNK_SIZE sets the selector's query chunk. Needs transformers and tqdm.
"""

import argparse
import itertools
import math
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, GlmMoeDsaConfig

import longspan
from longspan.integrations.recipe import query_chunk_size

# All other sizes are GLM-5.2's own: hidden 6,144, 64 heads on a latent of 512 + 64, a 32 x 128 indexer, top 2,048.
REDUCED = {
    "num_hidden_layers": 4, "indexer_types": ["full", "full", "shared", "full"],
    "first_k_dense_replace": 1, "n_routed_experts": 8, "num_experts_per_tok": 2, "use_cache": False,
}  # fmt: skip
TINY = {
    "hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 32, "num_attention_heads": 4,
    "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8,
    "v_head_dim": 16, "index_n_heads": 16, "index_head_dim": 16, "index_topk": 32,
}  # fmt: skip


def reduced_glm(device: str, vocabulary: int = 256) -> Any:
    """With random weights, the same on every call, and activation checkpointing on."""
    torch.manual_seed(0)
    sizes, dtype = (REDUCED | TINY, torch.float32) if device == "cpu" else (REDUCED, torch.bfloat16)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(GlmMoeDsaConfig(vocab_size=vocabulary, **sizes), dtype=dtype)
    model.activation_checkpointing_enable()
    return model


def packed_batches(documents: list[bytes], tokens: int, device: str) -> Iterator[dict[str, torch.Tensor]]:
    """Rows of `tokens` bytes, without end. A document that does not fit goes on in the next row."""
    upcoming, rest = itertools.cycle(documents), b""
    while True:
        pieces, room = [], tokens
        while room:
            rest = rest or next(upcoming)
            pieces.append(rest[:room])
            rest, room = rest[room:], room - len(pieces[-1])
        ids = torch.tensor([list(b"".join(pieces))], device=device)
        positions = torch.cat([torch.arange(len(piece)) for piece in pieces])[None].to(device)
        # The positions are enough for longspan; stock transformers finds the documents only by their offsets.
        offsets = torch.tensor([0, *itertools.accumulate(map(len, pieces))], device=device)
        labels = ids.masked_fill(positions == 0, -100)
        yield {"input_ids": ids, "position_ids": positions, "cu_seq_lens_q": offsets, "labels": labels}


def train(name: str, model: Any, documents: list[bytes], tokens: int, steps: int) -> list[float]:
    """Returns each step's language-model loss."""
    device = model.device.type
    rate = 5e-3 if device == "cpu" else 2e-5  # at full width, the loss spikes from about 5e-5
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    losses, batches = [], packed_batches(documents, tokens, device)
    for step in (progress := trange(steps, desc=name, unit="step")):
        started = time.perf_counter()
        output = model(**next(batches))
        output.loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        indexer = 0.0 if output.aux_loss is None else output.aux_loss.item()
        losses.append(output.loss.item() - indexer)
        line = f"{name} step {step + 1}: loss {losses[-1]:.4f}" + (f", indexer loss {indexer:.4f}" if indexer else "")
        line += f", {time.perf_counter() - started:.2f} s"
        progress.write(line if device == "cpu" else f"{line}, peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
        if not math.isfinite(losses[-1]):
            raise SystemExit(f"the loss is {losses[-1]} at step {step + 1}")
    return losses


def main(arguments: list[str] | None = None) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, help="a step; default: 16,384 on a GPU, 256 on a CPU")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--text", nargs="+", type=Path, help="a file a document; default: Python's language reference")
    parser.add_argument("--compare", action="store_true", help="train stock transformers too; no indexer loss")
    options = parser.parse_args(arguments)
    tokens = (256 if options.device == "cpu" else 16_384) if options.tokens is None else options.tokens
    if tokens < 2 or options.steps < 1:
        parser.error("--tokens must be at least 2, and --steps positive")
    try:
        chunk = query_chunk_size()
        documents = [path.read_bytes() for path in options.text or ()] or [text.encode() for text in topics.values()]
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not any(documents):
        parser.error("the --text files are empty")

    run = ([document for document in documents if document], tokens, options.steps)
    model = reduced_glm(options.device)
    longspan.patch(model, indexer_loss_weight=0.0 if options.compare else 1.0, query_chunk_size=chunk)
    curves = {"longspan": train("longspan", model, *run)}
    if options.compare:
        del model
        curves["stock"] = train("stock", reduced_glm(options.device), *run)
        gap = max(abs(ours / stock - 1) for ours, stock in zip(*curves.values(), strict=True))
        print(f"The two loss curves differ by at most {gap:.3%}.")
    return curves


if __name__ == "__main__":
    main()
