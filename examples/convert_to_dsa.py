"""Turn a small dense DeepSeek-V3 into a model with DeepSeek Sparse Attention, by DeepSeek-V3.2's recipe.

    python examples/convert_to_dsa.py                    # writes convert_to_dsa.png
    python examples/convert_to_dsa.py --text book.txt --steps 600

It first trains the dense model on the bytes of a text. Then it adds indexers and trains them alone, on dense attention
(the warm-up). Last, it trains everything on the chosen keys (the sparse stage). Needs transformers and matplotlib.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AutoModelForCausalLM, DeepseekV3Config, DeepseekV32Config

import longspan

SIZES = {
    "vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "first_k_dense_replace": 2,
    "num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32,
    "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16, "use_cache": False,
}  # fmt: skip
INDEXER = {"index_n_heads": 4, "index_head_dim": 32}
ROWS, MEASUREMENTS = 4, 10  # in a batch; in a stage


class Point(NamedTuple):
    """A measurement on text that is not trained on."""

    stage: str
    step: int
    language_loss: float
    indexer_loss: float
    mass: float  # the share of dense attention's probability that the chosen keys hold


def random_rows(text: Tensor, tokens: int) -> Tensor:
    starts = torch.randint(len(text) - tokens, (ROWS, 1))
    return text[(starts + torch.arange(tokens)).to(text.device)]


def train(model: Any, text: Tensor, tokens: int, steps: int, rate: float) -> Iterator[int]:
    """Yields the number of steps done: before the first, and then now and again."""
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=rate)
    yield 0
    for step in range(1, steps + 1):
        ids = random_rows(text, tokens)
        model.train()(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == steps or step % -(-steps // MEASUREMENTS) == 0:
            yield step


def with_indexers(weights: dict[str, Tensor], topk: int) -> Any:
    """A stock DeepSeek-V3.2 that has these weights, and random ones where they lack an indexer's."""
    config = DeepseekV32Config(**SIZES, **INDEXER, index_topk=topk)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    missing, unexpected = model.load_state_dict(weights, strict=False)
    if unexpected or any(".indexer." not in name for name in missing):
        raise ValueError(f"the weights do not fit: {missing + unexpected}")
    return model.to(next(iter(weights.values())).device)


@torch.no_grad()
def mass_on_chosen_keys(model: Any, ids: Tensor) -> float:
    """The mean over layers, heads and the queries that have a choice.

    A stock model that keeps every key gives the dense probabilities, and its indexers rank the keys, the best first.
    """
    topk, ranked = model.config.index_topk, []
    with torch.random.fork_rng(devices=[]):
        dense = with_indexers(model.state_dict(), topk=ids.shape[1]).eval()
    for layer in dense.model.layers:
        layer.self_attn.indexer.register_forward_hook(lambda module, args, keys: ranked.append(keys))
    probabilities = torch.stack(dense(ids, output_attentions=True).attentions).mean(2)[:, :, topk:]
    return float(probabilities.gather(3, torch.stack(ranked)[:, :, topk:, :topk].long()).sum(3).mean())


@torch.no_grad()
def measure(model: Any, ids: Tensor, stage: str, step: int) -> Point:
    output = model.eval()(ids, labels=ids)
    indexer = float(output.aux_loss)
    point = Point(stage, step, float(output.loss) - indexer, indexer, mass_on_chosen_keys(model, ids))
    print(f"{stage} step {step}: loss {point.language_loss:.4f}, indexer loss {indexer:.4f}, mass {point.mass:.1%}")
    return point


def convert(text: Tensor, tokens: int, topk: int, steps: int) -> tuple[float, list[Point]]:
    """The dense model's loss, and the measurements of the two stages."""
    torch.manual_seed(0)
    text, held_out = text.tensor_split([len(text) * 9 // 10])
    sample = random_rows(held_out, tokens)

    dense = AutoModelForCausalLM.from_config(DeepseekV3Config(**SIZES)).to(text.device)
    for step in train(dense, text, tokens, 2 * steps, rate=5e-3):
        with torch.no_grad():
            dense_loss = float(dense.eval()(sample, labels=sample).loss)
        print(f"dense step {step}: loss {dense_loss:.4f}")

    model = with_indexers(dense.state_dict(), topk)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".indexer." in name)
    longspan.patch(model, indexer_loss_weight=1.0, indexer_stage="dense")
    points = [measure(model, sample, "warm-up", step) for step in train(model, text, tokens, steps, rate=5e-3)]

    longspan.patch(model.requires_grad_(), indexer_loss_weight=1.0)
    points += [measure(model, sample, "sparse", steps + step) for step in train(model, text, tokens, steps, rate=5e-4)]
    return dense_loss, points


def plot(dense_loss: float, points: list[Point], topk: int) -> Figure:
    figure = Figure(figsize=(10, 3), layout="constrained")
    titles = {
        "indexer_loss": "Indexer loss, over the keys attended",
        "mass": f"Attention mass on the {topk} chosen keys",
        "language_loss": "Language loss",
    }
    for axes, (field, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        for stage in ("warm-up", "sparse"):
            own = [point for point in points if point.stage == stage]
            axes.plot([point.step for point in own], [getattr(point, field) for point in own], ".-", label=stage)
        axes.set(xlabel="step", title=title)
        axes.grid(alpha=0.3)
    axes.axhline(dense_loss, color="gray", linestyle=":", label="the dense model")
    axes.legend()
    return figure


def main(arguments: list[str] | None = None) -> tuple[float, list[Point]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=128, help="in a row")
    parser.add_argument("--topk", type=int, default=16)
    parser.add_argument("--steps", type=int, default=200, help="in each stage; the dense model gets twice as many")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--plot", type=Path, default=Path("convert_to_dsa.png"))
    options = parser.parse_args(arguments)
    if not 0 < options.topk < options.tokens or options.steps < 1:
        parser.error("--topk and --steps must be positive, and --tokens more than --topk")
    if not options.plot.parent.is_dir():
        parser.error(f"--plot must be in a folder that exists, got {options.plot}")
    try:
        text = options.text.read_bytes() if options.text else "".join(dict.fromkeys(topics.values())).encode()
    except OSError as error:
        parser.error(str(error))
    if len(text) < 20 * options.tokens:
        parser.error(f"the text must have at least {20 * options.tokens:,} bytes, got {len(text):,}")

    results = convert(torch.tensor(list(text), device=options.device), options.tokens, options.topk, options.steps)
    plot(*results, options.topk).savefig(options.plot, dpi=110)
    return results


if __name__ == "__main__":
    main()
