"""What each rank does to compare a model that transformers has sharded with the same model on one process."""

import functools
import os
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

import longspan
from longspan.integrations.transformers import dsa_attention
from longspan.integrations.transformers.releases import language_model_class
from tests.integrations.transformers.models import TOKENS, VOCABULARY, assert_same, gradients

PLANS = {
    "tensor": {"tp_size": 2},
    "fsdp": {"fsdp_size": 2},
    "expert": {"tp_size": 2, "ep_size": 2},
    "expert and fsdp": {"fsdp_size": 2, "ep_size": 2},
    "pipeline": {"pp_size": 2},
    "tensor and fsdp": {"tp_size": 2, "fsdp_size": 2},
    "tensor and pipeline": {"tp_size": 2, "pp_size": 2},
}


class Case(NamedTuple):
    family: str  # also the folder of its saved model
    plan: str
    patched: str  # "before" loading, "after" it, or "never"
    fused_loss: bool = False
    indexer_loss_weight: float = 0.0
    reentrant: bool | None = None  # how layers are checkpointed, if they are
    blocks: bool = False  # whether a DSA model takes the path of long inputs


def _load(folder, attention, **options):
    return language_model_class(Path(folder).name).from_pretrained(folder, attn_implementation=attention, **options)


def load(case):
    longspan.register()
    attention = "longspan" if case.patched == "before" else "eager"
    model = _load(case.family, attention, distributed_config=DistributedConfig(**PLANS[case.plan]))
    if case.patched == "after" or case.fused_loss or case.indexer_loss_weight:
        longspan.patch(model, fused_loss=case.fused_loss, indexer_loss_weight=case.indexer_loss_weight)
    if case.reentrant is not None:
        model.activation_checkpointing_enable({"use_reentrant": case.reentrant})
    return model


def _batch():
    """Four rows: whole, and padded on the left, inside, and on the left again."""
    ids = torch.randint(VOCABULARY, (4, TOKENS), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[1, :7] = mask[2, 15:20] = mask[3, :2] = 0
    return ids, mask


def _own_rows(model, plan):
    """Each rank of FSDP has rows of its own."""
    if "fsdp_size" not in PLANS[plan]:
        return slice(None)
    first = 2 * model._device_mesh["fsdp"].get_local_rank()
    return slice(first, first + 2)


@torch.no_grad()
def logits(model, rows):
    ids, mask = (x[rows] for x in _batch())
    return {"logits": model.eval()(ids, attention_mask=mask, use_cache=False).logits[mask.bool()]}


@torch.no_grad()
def packed_logits(model, rows):
    """Each row is two documents. Stock does not read their offsets, so it gets them one after the other."""
    ids = _batch()[0][rows]
    if model.config._attn_implementation == "eager":
        return {"logits": torch.cat([model.eval()(half).logits for half in ids.chunk(2, 1)], 1)}
    return {"logits": model.eval()(ids, cu_seq_lens_q=torch.arange(0, ids.numel() + 1, TOKENS // 2)).logits}


def training(model, rows):
    ids, mask = _batch()
    labels = ids.where((mask * mask.roll(1, 1)).bool(), -100)
    shards = len(ids) // len(ids[rows])
    items = (labels[:, 1:] != -100).sum() / shards  # FSDP averages its ranks' gradients
    model.train().zero_grad()
    loss = model(ids[rows], attention_mask=mask[rows], labels=labels[rows], num_items_in_batch=items).loss
    loss.backward()
    loss = loss.detach()
    if shards > 1:
        dist.all_reduce(loss)
        loss /= dist.get_world_size()
    return {"loss": loss} | {k: x.full_tensor() if isinstance(x, DTensor) else x for k, x in gradients(model).items()}


def _generate(model, ids, **options):
    output = model.eval().generate(
        ids, max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True, **options
    )
    return {"tokens": output.sequences, "logits": torch.stack(output.logits)}


def generation(model, rows):
    return _generate(model, _batch()[0][rows])


def padded_generation(model, rows):
    ids, mask = (x[rows] for x in _batch())
    return _generate(model, ids, attention_mask=mask)


def static_generation(model, rows):
    ids, mask = (x[rows] for x in _batch())
    return _generate(model, ids, attention_mask=mask, cache_implementation="static", disable_compile=True)


@functools.cache
def _alone(folder, indexer_loss_weight):
    """Stock has no indexer loss. test_indexer_loss.py checks the one-process one."""
    model = _load(folder, "eager")
    return longspan.patch(model, indexer_loss_weight=indexer_loss_weight) if indexer_loss_weight else model


@functools.cache
def _expected(folder, indexer_loss_weight, task, start, stop):
    return task(_alone(folder, indexer_loss_weight), slice(start, stop))


def check(case, *tasks):
    model = load(case)
    rows = _own_rows(model, case.plan)
    for task in tasks:
        whole = slice(None) if task is training else rows
        try:
            with mock.patch.object(dsa_attention, "BLOCK_TOKENS", 40 if case.blocks else dsa_attention.BLOCK_TOKENS):
                actual = task(model, rows)
            assert_same(actual, _expected(case.family, case.indexer_loss_weight, task, whole.start, whole.stop))
        except Exception as error:
            error.add_note(f"in {task.__name__} of {case}")
            raise


def run_checks(folder, checks):
    rank, ranks = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks)
    os.chdir(folder)
    # Every load would make new process groups, whose threads are never freed and soon swamp the machine.
    dist.init_device_mesh = functools.cache(dist.init_device_mesh)
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # stock's head does
    for function, families in checks.items():
        for family in families:
            function(family)
