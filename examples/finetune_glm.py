"""Fine-tune a reduced GLM-5.2 with TRL's SFTTrainer, on packed text: full size on a GPU, tiny on a CPU.

    python examples/finetune_glm.py                  # 128K tokens a step
    python examples/finetune_glm.py --tokens 16384
    python examples/finetune_glm.py --tokenizer NAME --text book.txt notes.txt
    torchrun --standalone --nproc-per-node 2 examples/finetune_glm.py  # the processes share each row's tokens

The model has GLM-5.2's whole vocabulary and random weights, and trains its indexers too. Nothing is saved, and
only --tokenizer uses the network. Needs transformers and trl.
"""

import os

if __name__ == "__main__":  # before torch loads; fragments would not leave room for 128K tokens
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")

import argparse
import math
import resource
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from datasets import Dataset
from tokenizers import ByteLevelBPETokenizer
from train_glm import reduced_glm
from transformers import AutoTokenizer, PreTrainedTokenizerFast, PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

import longspan

VOCABULARY = 154_880
END = "<|endoftext|>"


def python_text(device: str) -> list[str]:
    """The language reference, and for a GPU the standard library's modules: over a million tokens."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")) if device == "cuda" else []
    return [*topics.values(), *(path.read_text(encoding="utf-8") for path in modules)]


def train_tokenizer(documents: list[str], words: int) -> Any:
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(documents, vocab_size=words, special_tokens=[END], show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token=END)


def peak_gib(device: str) -> float:
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


class Report(TrainerCallback):
    """A line for each step."""

    started, tokens = 0.0, 0

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.started = time.perf_counter()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "loss" not in logs:
            return
        before, self.tokens = self.tokens, int(logs["num_tokens"]) // args.world_size  # TRL counts them on each rank
        line = (
            f"step {state.global_step}: {self.tokens - before:,} tokens, loss {logs['loss']:.4f}, "
            f"indexer loss {logs['indexer_loss']:.4f}, {time.perf_counter() - self.started:.2f} s, "
            f"peak {peak_gib(args.device.type):.1f} GiB"
        )
        if state.is_world_process_zero:
            print(line, flush=True)
        if not math.isfinite(logs["loss"] + logs["indexer_loss"]):
            raise SystemExit(f"a loss is not finite at step {state.global_step}")


def make_trainer(documents: list[str], tokenizer: Any, device: str, tokens: int, steps: int, folder: str) -> Any:
    group = dist.group.WORLD if dist.is_initialized() else None
    model = longspan.patch(reduced_glm(device, VOCABULARY), indexer_loss_weight=1.0, context_group=group)
    settings = SFTConfig(
        output_dir=folder,
        packing=True,
        packing_strategy="bfd_split",  # the default would drop whatever a document has beyond one row
        max_length=tokens,
        per_device_train_batch_size=1,
        max_steps=steps,
        learning_rate=5e-3 if device == "cpu" else 2e-5,  # at full width, the loss spikes from about 5e-5
        lr_scheduler_type="constant",
        use_cpu=device == "cpu",
        bf16=device == "cuda",
        ddp_backend=None if group is None else dist.get_backend(),
        save_strategy="no",
        logging_steps=1,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
    )
    dataset = Dataset.from_dict({"text": documents})
    trainer = SFTTrainer(model, settings, train_dataset=dataset, processing_class=tokenizer, callbacks=[Report()])
    trainer.remove_callback(PrinterCallback)
    return trainer


def main(arguments: list[str] | None = None) -> Any:
    """Returns the trainer."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, help="a step; default: 131,072 on a GPU, 256 on a CPU")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--text", nargs="+", type=Path, help="a UTF-8 file a document; default: Python's own text")
    parser.add_argument("--tokenizer", help="a name on the Hub, or a folder; default: a BPE trained on the text")
    options = parser.parse_args(arguments)
    tokens = (256 if options.device == "cpu" else 131_072) if options.tokens is None else options.tokens
    if tokens < 2 or options.steps < 1:
        parser.error("--tokens must be at least 2, and --steps positive")
    words = 512 if options.device == "cpu" else 32_768  # short rows teach little unless their words recur
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none")
    try:
        documents = [path.read_text(encoding="utf-8") for path in options.text or ()] or python_text(options.device)
        if not (documents := [document for document in documents if document]):
            parser.error("the --text files are empty")
        named = options.tokenizer
        tokenizer = AutoTokenizer.from_pretrained(named) if named else train_tokenizer(documents, words)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(tokenizer) > VOCABULARY:
        parser.error(f"the tokenizer has {len(tokenizer):,} words, and the model only {VOCABULARY:,}")

    if dist.is_torchelastic_launched():
        if options.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(documents, tokenizer, options.device, tokens, options.steps, folder)
        full = trainer.train_dataset.filter(lambda lengths: sum(lengths) > 0.99 * tokens, input_columns="seq_lengths")
        if len(full) and not options.text:  # so that every step is of the size asked for
            trainer.train_dataset = full
        trainer.train()
    if dist.is_torchelastic_launched():
        dist.barrier()  # a rank that exits while gloo is still releasing its last tensors can abort
        dist.destroy_process_group()
    return trainer


if __name__ == "__main__":
    main()
