"""Seeded combinations of everything that a call can bring, against the stock eager model.

`LONGSPAN_SEEDS=1000` runs more of them.
"""

import copy
import itertools
import os

import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves

import longspan
from longspan.integrations.transformers import dsa_attention
from longspan.integrations.transformers.families import FAMILIES, installed_release
from tests.integrations.transformers import draws
from tests.integrations.transformers.models import VOCABULARY, assert_same, gradients

SEEDS = int(os.environ.get("LONGSPAN_SEEDS", 160))
ROW_ADAPTERS = ["other", "default", "__base__"]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def looks_packed(positions):
    """They rise somewhere, and wherever they do not, they go back to their lowest."""
    falls = [after for before, after in itertools.pairwise(positions) if after <= before]
    return 0 < len(falls) < len(positions) - 1 and set(falls) == {min(positions)}


def refusal(case, batch, targets):
    """The words that a draw must be refused with, if any."""
    if case.packing and (case.stepped or FAMILIES[case.family].recurrent):
        return "packed documents"
    if case.stepped and batch.positions is not None:  # a few odd positions may, such as 0 0 1
        rows = list(zip(batch.positions, batch.mask.bool(), strict=True))
        if any(looks_packed(row[step][real[step]].tolist()) for row, real in rows for step in batch.steps):
            return "packed documents"
    if case.adapter == "prefix" and FAMILIES[case.family].sparse:  # stock fails on the prefix's shape
        return "prefix tuning"
    if case.adapter == "activated lora" and "lm_head" in targets and case.fused_loss:
        return "the head cannot have aLoRA"
    if case.adapter == "activated lora" and "kv_b_proj" in targets:
        return "kv_b_proj is absorbed as a matrix"
    return None


def call(case, batch, rows=slice(None), slots=slice(None), **changes):
    arguments = {
        "input_ids": batch.ids[rows, slots],
        "labels": batch.labels[rows, slots],
        "use_cache": bool(case.cache),
    }
    if case.padding != "no mask":
        arguments["attention_mask"] = batch.mask[rows, slots]
    if batch.positions is not None:
        arguments["position_ids"] = batch.positions[rows, slots]
    if case.adapter == "lora by row":
        arguments["adapter_names"] = ROW_ADAPTERS[: case.rows][rows]
    return (rows, slots), arguments | changes


def plain_calls(case, batch):
    """One pass, or one for each packed document."""
    if not case.packing:
        yield call(case, batch)
        return
    for row, numbers in enumerate(batch.documents):
        for number in numbers.unique():
            places = (numbers == number).nonzero()[:, 0]
            rows, slots = slice(row, row + 1), slice(int(places[0]), int(places[-1]) + 1)
            positions = places[None] if batch.positions is None else batch.positions[rows, slots]
            if batch.positions is None and case.family == "deepseek_v4":  # its pooled keys' positions begin at 0
                positions = None
            yield call(case, batch, rows, slots, attention_mask=batch.mask[rows, slots], position_ids=positions)


def drawn_calls(case, batch, config):
    marks = {}
    if case.cache == "static":
        marks["cache"] = transformers.StaticCache(config, case.length + 5)
    elif case.cache == "dynamic":
        marks["cache"] = transformers.DynamicCache(config=config)
    for slots in batch.steps:
        if case.packing == "mask":
            marks["attention_mask"] = (batch.mask * batch.documents)[:, : slots.stop]
        elif case.padding != "no mask":
            marks["attention_mask"] = batch.mask[:, : slots.stop]
        if case.packing == "offsets":
            numbers = (batch.documents + case.length * torch.arange(case.rows)[:, None])[:, slots]
            lengths = numbers.flatten().unique_consecutive(return_counts=True)[1]
            marks["cu_seq_lens_q"] = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
        yield call(case, batch, slots=slots, **marks)


def results(model, case, batch, calls, autocast=False, fused_loss=False):
    """The logits of real tokens, the loss and its gradients. A cache that is written in place has none."""
    in_place = case.cache == "static" or (case.stepped and FAMILIES[case.family].recurrent)
    model.train(not case.stepped and case.adapter != "lora by row").zero_grad()
    logits, loss = torch.zeros(*batch.ids.shape, VOCABULARY), 0
    with torch.set_grad_enabled(not in_place), torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        for place, arguments in calls:
            for_logits = arguments | {"labels": None}
            if fused_loss and "cache" in arguments:
                for_logits["cache"] = _copied(arguments["cache"])
            output = model(**arguments, num_items_in_batch=int((batch.labels != -100).sum()))
            loss = loss + output.loss
            if fused_loss:
                assert output.logits is None
                output = model(**for_logits)
            logits[place] = output.logits[:, -arguments["input_ids"].shape[1] :].detach().float()
    if loss.requires_grad:
        loss.backward()
    return {"logits": logits[batch.mask.bool()], "loss": loss.detach()} | gradients(model)


def _copied(cache):
    held = [x for layer in cache.layers for x in tree_leaves(vars(layer)) if isinstance(x, torch.Tensor)]
    return copy.deepcopy(cache, {id(x): x.detach().clone() for x in held})


def _with_connections_whole(found):
    """A hyper-connection's few scales and biases go with its weights, as one tensor.

    Each is a single sum that cancels, so in bfloat16 one run's error says nothing about another's.
    """
    found = dict(found)
    for name in [name for name in found if name.endswith(("_hc.scale", ".hc_scale")) and found[name] is not None]:
        prefix = name.removesuffix("scale")
        found[prefix + "*"] = torch.cat([found.pop(prefix + part).flatten() for part in ("fn", "base", "scale")])
    return found


def assert_as_close(actual, plain, exact):
    actual, plain, exact = map(_with_connections_whole, (actual, plain, exact))
    for name, expected in exact.items():
        if expected is None:
            assert actual[name] is None, name
        else:
            error, stock_error = ((x[name] - expected).norm() for x in (actual, plain))
            assert error <= 2 * stock_error + 2**-6 * expected.norm(), name


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_patched_model_computes_what_stock_does(seed, monkeypatch):
    case = draws.draw(seed)
    if case.autocast and case.cache == "static" and installed_release() < (5, 26):
        pytest.skip("this transformers' static cache raises under autocast, in stock models too")
    batch, stock = draws.batch_of(case), draws.model_of(case)
    targets = draws.targets_of(stock)
    print(case, targets)
    patched = longspan.patch(copy.deepcopy(stock), fused_loss=case.fused_loss)
    if case.blocks:
        monkeypatch.setattr(dsa_attention, "BLOCK_TOKENS", 12 * case.rows)
    if case.reentrant is not None:
        for model in (stock, patched):
            model.activation_checkpointing_enable({"use_reentrant": case.reentrant})
    stock, patched = (draws.adapted(model, case.adapter, targets) for model in (stock, patched))

    def run_patched():
        return results(patched, case, batch, drawn_calls(case, batch, patched.config), case.autocast, case.fused_loss)

    if words := refusal(case, batch, targets):
        with pytest.raises(ValueError, match=words):
            run_patched()
        return
    exact = copy.deepcopy(results(stock, case, batch, plain_calls(case, batch)))
    if case.autocast:
        assert_as_close(run_patched(), results(stock, case, batch, plain_calls(case, batch), True), exact)
    else:
        assert_same(run_patched(), exact)
