"""Every family under transformers' own parallel plans, on real processes, against the stock model on one process.

Starting a world is dear, so each test runs many cases in one.
"""

import pytest
import torch
import torch.distributed as dist
from transformers.distributed import DistributedConfig

import longspan
from longspan.integrations.transformers.families import FAMILIES, installed_release
from longspan.integrations.transformers.releases import tiny_config
from tests.integrations.transformers import sharded
from tests.integrations.transformers.models import is_available, random_ids, stock_model
from tests.integrations.transformers.sharded import Case, check
from tests.parallel.launch import launch

pytestmark = pytest.mark.slow

GLM, DEEPSEEK = "glm_moe_dsa", "deepseek_v32"
MAIN_FAMILIES = [GLM, "gpt_oss", "llama"]
HAS_EXPERT_PLANS = hasattr(DistributedConfig, "ep_size")  # transformers 5.16 has none
# Stock GLM5-Next's linear attention fails under the tensor plan, and FSDP loads wrong weights into its convolution.
SHARDABLE = {"glm5_next": {"layer_types": ["indexed_attention"] * 3}}
GENERATION = [sharded.generation, sharded.padded_generation, sharded.static_generation]


def has_experts(family):
    return tiny_config(family).get_text_config().base_model_ep_plan is not None


def before_and_after(family, plan):
    check(Case(family, plan, "before"), sharded.training)
    check(Case(family, plan, "after", fused_loss=True), sharded.training, sharded.padded_generation)


def sharded_weights(family):
    before_and_after(family, "tensor")
    before_and_after(family, "fsdp")
    if not HAS_EXPERT_PLANS:
        return
    if has_experts(family):
        before_and_after(family, "expert")
    else:
        with pytest.raises(ValueError, match="has no `ep_plan`"):
            sharded.load(Case(family, "expert", "never"))


def pipeline(family, ways=("before", "after")):
    for patched in ways:
        case = Case(family, "pipeline", patched)
        if not FAMILIES[family].pipelines:  # `what_stock_gets_wrong_in_a_pipeline` shows why
            with pytest.raises(ValueError, match=f"pipeline parallelism .* {family}"):
                check(case, sharded.logits)
        else:
            check(case, sharded.logits, sharded.padded_generation)


def once_under_each_plan(family):
    """The main families show that it makes no difference when a model is patched, or whether its loss is fused."""
    case = Case(family, "tensor", "after", fused_loss=True)
    if FAMILIES[family].sparse:
        case = case._replace(indexer_loss_weight=0.3, reentrant=False, blocks=True)
    check(case, sharded.training, sharded.padded_generation)
    check(case._replace(plan="fsdp", patched="before"), sharded.training)
    if HAS_EXPERT_PLANS and has_experts(family):
        check(Case(family, "expert", "before"), sharded.training)
    if FAMILIES[family].towers is None:  # transformers cannot load the others in stages
        pipeline(family, ["after"])


def every_cache(family):
    for plan in ("tensor", "fsdp", *["pipeline"] * FAMILIES[family].pipelines):
        check(Case(family, plan, "before"), sharded.packed_logits, *GENERATION)


def indexer_loss(family, plans=("tensor", "fsdp", "expert")):
    for plan in plans:
        case = Case(family, plan, "after", indexer_loss_weight=0.3)
        check(case, sharded.training)
        check(case._replace(patched="before", fused_loss=True, reentrant=False, blocks=True), sharded.training)


def experts_with_fsdp(family):
    before_and_after(family, "expert and fsdp")


def a_pipeline_has_no_loss(family):
    ids = torch.arange(8)[None]
    assert sharded.load(Case(family, "pipeline", "never"))(ids, labels=ids).loss is None
    for option in ({"fused_loss": True}, *[{"indexer_loss_weight": 0.3}] * (family == DEEPSEEK)):
        with pytest.raises(ValueError, match="do not work under pipeline parallelism"):
            sharded.load(Case(family, "pipeline", "after", **option))(ids, labels=ids)


def what_stock_gets_wrong_in_a_pipeline(family):
    case = Case(family, "pipeline", "never")
    if family == GLM:  # the base model alone, since a stage that fails would leave the next one waiting
        with pytest.raises(ValueError, match="too many values to unpack"):
            sharded.load(case).model(inputs_embeds=torch.zeros(3, 4, 32))
    else:  # a later stage sizes its mask by the first layer of the cache, which it never fills
        with pytest.raises(AssertionError, match="not close"):
            check(case, sharded.padded_generation)


def context_parallelism_is_refused(family):
    from torch.distributed.tensor.experimental import context_parallel

    model, ids = longspan.patch(stock_model(family)), random_ids("cpu")
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    with (
        context_parallel(mesh, buffers=[ids], buffer_seq_dims=[1]),
        pytest.raises(ValueError, match="context parallel"),
    ):
        model(ids)
    assert model(ids).logits.isfinite().all()


def two_dimensions(family):
    before_and_after(family, "tensor and fsdp")
    if FAMILIES[family].sparse:
        indexer_loss(family, ["tensor and fsdp"])
    with pytest.raises(KeyError, match="weight"):  # stock looks for the weights of the other stage's layers
        sharded.load(Case(family, "tensor and pipeline", "never"))


def run_world(ranks, folder, checks):
    """`checks` gives each function its families."""
    checks = {function: list(filter(is_available, families)) for function, families in checks.items()}
    for family in sorted({family for families in checks.values() for family in families}):
        stock_model(family, **SHARDABLE.get(family, {})).save_pretrained(folder / family)
    launch(ranks, sharded.run_checks, folder, checks, timeout=120)


def test_the_main_families_on_two_ranks(tmp_path):
    checks = {
        sharded_weights: MAIN_FAMILIES,
        pipeline: MAIN_FAMILIES,
        indexer_loss: [GLM],
        context_parallelism_is_refused: MAIN_FAMILIES,
    }
    run_world(2, tmp_path, checks)


@pytest.mark.wide
def test_every_other_family_on_two_ranks(tmp_path):
    others = [family for family in FAMILIES if family not in (*MAIN_FAMILIES, "qwen4_exp")]  # a copy of qwen4_moe
    checks = {
        once_under_each_plan: others,
        experts_with_fsdp: [GLM, "gpt_oss"] if HAS_EXPERT_PLANS else [],
        every_cache: [*MAIN_FAMILIES, DEEPSEEK],
        a_pipeline_has_no_loss: [DEEPSEEK, "llama"],
        what_stock_gets_wrong_in_a_pipeline: [GLM, DEEPSEEK, "llama"],
    }
    run_world(2, tmp_path, checks)


@pytest.mark.skipif(installed_release() < (5, 26), reason="this transformers cannot load a model under two plans")
def test_two_plans_at_once_on_four_ranks(tmp_path):
    run_world(4, tmp_path, {two_dimensions: [GLM, "llama"]})
