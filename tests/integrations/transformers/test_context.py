"""`context_group` on real processes, against the same patched model on one. Other files hold that one to stock.

Starting a world is dear, so one of four processes runs every case, in groups of two, three and four.
"""

import copy
import itertools
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import longspan
from longspan.integrations.transformers import dsa_attention
from longspan.integrations.transformers.families import FAMILIES, installed_release
from tests.integrations.transformers import conftest, sharded  # noqa: F401  (the ranks need its names too)
from tests.integrations.transformers.draws import adapted
from tests.integrations.transformers.images import labelled, with_images, without_key_biases
from tests.integrations.transformers.invariant import decoded, invariant_layers
from tests.integrations.transformers.models import assert_same, gradients, is_available, stock_model, with_gradients
from tests.integrations.transformers.packing import packed, results
from tests.integrations.transformers.test_indexer_loss import WEIGHT, own_loss
from tests.parallel.launch import launch

GLM, DEEPSEEK = "glm_moe_dsa", "deepseek_v32"
MAIN_FAMILIES = [GLM, "gpt_oss", "llama"]
PADDED = [[4, 15, -2, 2], [-10, 13], [23]]


def two_models(family, group, config=None, **options):
    torch.manual_seed(0)
    stock = stock_model(family, **config or {})
    options = {"indexer_loss_weight": WEIGHT * FAMILIES[family].sparse} | options
    return longspan.patch(copy.deepcopy(stock), **options), longspan.patch(stock, context_group=group, **options)


def averaged(found, group):
    """The mean of the ranks' gradients, as DDP would take it. Other results stay each rank's own."""
    parts = [x for name, x in found.items() if x is not None and name not in ("loss", "logits")]
    dist.all_reduce(flat := torch.cat([x.flatten() for x in parts]), group=group)
    for x, total in zip(parts, flat.split([x.numel() for x in parts]), strict=True):
        x.copy_(total.view_as(x) / group.size())
    return found


def compare(family, group, batch, config=None, reentrant=None, block=1000, **options):
    alone, shared = two_models(family, group, config, **options)
    expected = results(alone, batch)
    if reentrant is not None:
        shared.activation_checkpointing_enable({"use_reentrant": reentrant})
    with mock.patch.object(dsa_attention, "BLOCK_TOKENS", block):
        assert_same(averaged(results(shared, batch), group), expected)


def a_padded_and_packed_step(family, group):
    compare(family, group, packed(PADDED), reentrant=False)


def images(family, group):
    batch = labelled(with_images(family, [0, 3]))
    alone, shared = two_models(family, group)
    shared.activation_checkpointing_enable()
    with mock.patch.object(dsa_attention, "BLOCK_TOKENS", 20):
        found = averaged(results(shared, batch), group)
    assert_same(without_key_biases(found), without_key_biases(results(alone, batch)))
    for name in ("input_ids", "pixel_values"):
        with pytest.raises(ValueError, match="must pass the same whole batch"):
            shared(**batch | {name: batch[name].roll(group.rank(), 0), "labels": None})


def other_batches(family, group):
    ids = packed([[29]])["input_ids"]
    compare(family, group, {"input_ids": ids, "labels": ids})
    compare(family, group, {"input_ids": ids[:, :2], "labels": ids[:, :2]})  # some ranks have no token
    marks = {"cu_seq_lens_q": torch.tensor([0, 11, 29]), "shift_labels": ids.flip(1), "num_items_in_batch": 50}
    compare(family, group, {"input_ids": ids, "labels": ids} | marks, reentrant=True)


def long_inputs_and_the_dense_stage(family, group):
    for options in ({"reentrant": False}, {}, {"indexer_stage": "dense", "reentrant": False}):
        compare(family, group, packed(PADDED), block=20, **options)
    compare(family, group, packed([[11, 12]]), indexer_stage="dense")


def a_routers_loss(family, group):
    compare(family, group, packed(PADDED), {"output_router_logits": True, "router_aux_loss_coef": 0.5})


def rope_that_follows_the_length(family, group):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    compare(family, group, packed([[29]]), {"rope_parameters": rope, "max_position_embeddings": 8})


def outputs_are_gathered(family, group):
    ids, found = packed([[13], [13]])["input_ids"], []
    alone, shared = two_models(family, group)
    for model in (alone, copy.deepcopy(shared)):
        embeddings = model.get_input_embeddings()(ids)
        output = model(inputs_embeds=embeddings, output_hidden_states=True)
        own_loss(output.logits, ids).backward()
        as_tuple = model.model(ids, return_dict=False, use_cache=False)
        states = dict(enumerate(output.hidden_states)) | {"logits": output.logits, "tuple": as_tuple[0]}
        found.append((states, gradients(model)))
        assert isinstance(as_tuple, tuple)
    assert_same(found[1][0], found[0][0])
    assert_same(averaged(found[1][1], group), found[0][1])


def each_rank_does_its_share(family, group):
    model, lengths = two_models(family, group)[1], []
    for module in (model.model.embed_tokens, model.model.layers[-1].mlp, model.lm_head):
        module.register_forward_pre_hook(lambda module, args: lengths.append(args[0].shape[:2].numel()))
    assert model(**packed([[48], [48]])).logits is None
    assert lengths == [96 // group.size() + 1] * 3


def compiled(family, group):
    (alone, shared), batch = two_models(family, group, {"num_hidden_layers": 1}), packed([[23]])
    shared.model.layers[0].compile(backend="eager")
    assert_same(averaged(results(shared, batch), group), results(alone, batch))


def with_lora(family, group):
    models = two_models(family, group, indexer_loss_weight=0)
    (alone, shared), batch = (adapted(model, "lora", ["o_proj", "lm_head"]) for model in models), packed(PADDED)
    assert_same(averaged(results(shared, batch), group), results(alone, batch))


def the_bits_of_decoding_on_one_process(family, group, **options):
    alone, shared = two_models(family, group, batch_invariant=True, **options)
    batch = packed(PADDED)
    for model in (alone, shared):
        model.set_experts_implementation("eager")
    with invariant_layers():
        found = shared(**batch | {"labels": None}).logits[-1]
        assert torch.equal(found, decoded(alone, batch["input_ids"][-1:], None, [20, 21, 22])[0])


def the_bits_of_the_dense_stage(family, group):
    the_bits_of_decoding_on_one_process(family, group, indexer_stage="dense")


def refusals(family, group):
    (alone, model), batch = two_models(family, group), packed([[11, 12]])
    ids = batch["input_ids"]
    for call in (
        lambda: model(ids, use_cache=True),
        lambda: model(ids, cache=transformers.DynamicCache(config=model.config)),
        lambda: model.generate(ids, max_new_tokens=1),
    ):
        with pytest.raises(ValueError, match="context_group cannot fill or read a cache"):
            call()
    for name in batch:
        with pytest.raises(ValueError, match="must pass the same whole batch"):
            model(**batch | {name: batch[name].roll(group.rank(), 1)})
    with pytest.raises(ValueError, match="must pass the same whole batch"):
        model(ids[:, group.rank() :])
    with pytest.raises(ValueError, match="cannot have logits_to_keep"):
        model(**batch, logits_to_keep=3)
    with pytest.raises(ValueError, match="cannot have aLoRA"):
        adapted(copy.deepcopy(model), "activated lora", ["o_proj"])(ids)
    with pytest.raises(TypeError, match="context_group must be None, or a ProcessGroup"):
        longspan.patch(model, context_group=2)
    longspan.patch(model)
    assert_same(*(with_gradients(m, m(ids, use_cache=True).logits) for m in (model, longspan.patch(alone))))


def whole(found):
    return {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in found.items()}


def with_fsdp(family, mesh):
    """Each context group has a batch of its own, and the weights are sharded over one axis or both."""
    token = torch.tensor([[5]])  # one rank's share is empty
    for weights, block, other in (
        (mesh, 1000, {"input_ids": token, "labels": token, "shift_labels": token + 1}),
        (dist.init_device_mesh("cpu", (4,)), 12, packed([[30]], seed=1)),
    ):
        batches = [packed(PADDED), other]
        alone, model = two_models(family, mesh["context"])
        losses = [alone(**batch).loss for batch in batches]
        (sum(losses) / 2).backward()
        model.activation_checkpointing_enable()
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=weights)
        with mock.patch.object(dsa_attention, "BLOCK_TOKENS", block):
            found = results(model, batches[own := mesh["data"].get_local_rank()])
        assert_same(whole(found), {"loss": losses[own].detach()} | gradients(alone))


def with_tensor_parallelism(family, folder):
    alone, batch = two_models(family, None)[0], packed(PADDED)
    alone.save_pretrained(folder / family)
    dist.barrier()
    model = sharded.load(sharded.Case(str(folder / family), "tensor and fsdp", "never")).train()
    longspan.patch(
        model, indexer_loss_weight=WEIGHT * FAMILIES[family].sparse, context_group=model._device_mesh["fsdp"]
    )
    assert_same(whole(results(model, batch)), results(alone, batch))


def run(check, families, *args):
    for family in filter(is_available, families):
        try:
            check(family, *args)
        except BaseException as error:
            error.add_note(f"in {check.__name__} of {family}, with {args}")
            raise


def on_a_rank(folder):
    rank = dist.get_rank()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="4")
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    transformers.logging.disable_progress_bar()
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "context"))
    two, three, side = mesh["context"].get_group(), dist.new_group([1, 2, 3]), mesh["data"].get_local_rank()

    run(a_padded_and_packed_step, [name for name, x in FAMILIES.items() if not x.recurrent][side::2], two)
    run(a_routers_loss, ["gpt_oss", "mixtral", "qwen2_moe", "qwen3_moe", "granitemoe_swa", "flint"][side::2], two)
    run(images, ["hy_v4_vl", "mistral_large4", "dots3_note"][side::2], two)
    run(compiled, [DEEPSEEK][side::2], two)
    run(the_bits_of_decoding_on_one_process, [GLM, "deepseek_v4", "gpt_oss"][side::2], two)
    run(the_bits_of_the_dense_stage, [GLM] * side, two)
    for check in (rope_that_follows_the_length, outputs_are_gathered, each_rank_does_its_share, with_lora, refusals):
        run(check, [GLM, "llama"][side::2], two)
    for group, check in itertools.product(
        [three] * (rank > 0) + [dist.group.WORLD], (a_padded_and_packed_step, other_batches)
    ):
        run(check, MAIN_FAMILIES, group)
    run(long_inputs_and_the_dense_stage, [GLM, DEEPSEEK][side::2], two)
    if rank > 0:
        run(long_inputs_and_the_dense_stage, [GLM], three)
    run(with_fsdp, MAIN_FAMILIES, mesh)
    if installed_release() >= (5, 26):
        run(with_tensor_parallelism, [GLM, "llama"], folder)


@pytest.mark.slow
def test_groups_of_two_three_and_four_match_one_process(tmp_path):
    launch(4, on_a_rank, tmp_path)


def test_a_group_needs_torch_distributed():
    with pytest.raises(ValueError, match=r"context_group needs torch\.distributed"):
        longspan.patch(stock_model("llama"), context_group=object())
