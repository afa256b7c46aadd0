"""Batches of packed and padded documents, and what the stock model makes of each document alone."""

import pytest
import torch

from tests.integrations.transformers.models import VOCABULARY, gradients
from tests.integrations.transformers.test_indexer_loss import WEIGHT, dense_losses


def packed(rows, device="cpu", seed=0):
    """Each row lists its documents' lengths. A negative one is padding. There is a mask only if there is padding."""
    runs = [[torch.arange(n) if n > 0 else torch.full((-n,), -1) for n in row] for row in rows]
    positions = torch.stack([torch.cat(row) for row in runs])
    ids = torch.randint(VOCABULARY, positions.shape, generator=torch.Generator().manual_seed(seed))
    batch = {"input_ids": ids, "position_ids": positions.clamp(min=0), "labels": ids.where(positions > 0, -100)}
    if (positions < 0).any():
        batch["attention_mask"] = (positions >= 0).long()
    return {name: x.to(device) for name, x in batch.items()}


def results(model, batch, **arguments):
    """A step's loss and gradients."""
    model.zero_grad()
    (loss := model(**batch, **arguments).loss).backward()
    return {"loss": loss.detach()} | gradients(model)


def one_by_one(stock, batch, with_indexer_loss):
    """`results`, from each document alone."""
    stock.zero_grad()
    real = batch.get("attention_mask", torch.ones_like(batch["labels"])).bool()
    starts = (batch["position_ids"][real] == 0).nonzero()[1:, 0].tolist()
    total, count = 0, (batch["labels"] != -100).sum()
    for ids in batch["input_ids"][real][None].tensor_split(starts, 1):
        if (labels := ids.shape[1] - 1) == 0:
            continue
        own = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
        language, divergence = (
            dense_losses(stock, own, pytest.MonkeyPatch()) if with_indexer_loss else (stock(**own).loss, 0)
        )
        total = total + (language + WEIGHT * divergence) * labels / count
    total.backward()
    return {"loss": total.detach()} | gradients(stock)
