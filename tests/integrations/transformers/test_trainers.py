"""Patched models under the real Trainer, TRL and PEFT, against stock transformers."""

import copy
import functools
import os

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import longspan
from tests.integrations.transformers.models import TOKENS, VOCABULARY, assert_same, gradients, needs, stock_model
from tests.integrations.transformers.test_indexer_loss import WEIGHT, dense_losses
from tests.parallel.launch import launch

trl, peft, datasets = map(pytest.importorskip, ["trl", "peft", "datasets"])
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::FutureWarning")]

GLM = "glm_moe_dsa"
both_families = pytest.mark.parametrize("family", [GLM, "llama"])
ADAPTED = {GLM: ["q_b_proj", "kv_b_proj", "o_proj"], "llama": ["q_proj", "v_proj"]}
INDEXER = ["wq_b", "wk", "weights_proj"]


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")


def documents(*shapes):
    """One for each length and count of masked labels."""
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(3, VOCABULARY, (length,), generator=generator).tolist() for length, _ in shapes]
    return [{"input_ids": x, "labels": [-100] * n + x[n:]} for x, (_, n) in zip(rows, shapes, strict=True)]


UNEVEN = documents((TOKENS, 22), (TOKENS, 2))
RAGGED = documents((24, 22), (13, 2), (17, 5), (11, 1))


def new_stock(family=GLM):
    torch.manual_seed(0)
    return stock_model(family)


def new_patched(family=GLM, **options):
    return longspan.patch(new_stock(family), indexer_loss_weight=WEIGHT if family == GLM else 0, **options)


def lora(family, indexer=False):
    return peft.LoraConfig(r=4, target_modules=ADAPTED[family] + INDEXER * indexer, init_lora_weights=False)


def settings(kind, folder, batch=2, accumulation=1, **changes):
    defaults = {
        "use_cpu": True, "bf16": False, "max_steps": 1, "max_grad_norm": 0, "learning_rate": 0, "logging_steps": 1,
        "save_strategy": "no", "disable_tqdm": True, "report_to": "none",
    }  # fmt: skip
    return kind(
        str(folder), per_device_train_batch_size=batch, gradient_accumulation_steps=accumulation, **defaults | changes
    )


def plain_trainer(model, folder, rows=UNEVEN, loss=None, **changes):
    arguments = settings(transformers.TrainingArguments, folder, **changes)
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows, compute_loss_func=loss)


def sft_trainer(model, folder, rows=UNEVEN, loss=None, adapter=None, **changes):
    data = datasets.Dataset.from_list(rows)
    return trl.SFTTrainer(
        model, settings(trl.SFTConfig, folder, **changes), train_dataset=data, eval_dataset=data,
        processing_class=tokenizer(), compute_loss_func=loss, peft_config=adapter,
    )  # fmt: skip


def words(ids):
    return "".join(f"w{i} " for i in ids)


def dpo_trainer(model, folder, adapter=None, **changes):
    rows = [row["input_ids"] for row in RAGGED[:2]]
    data = [{"prompt": words(x[:6]), "chosen": words(x[6:]), "rejected": words(x[:8:-1])} for x in rows]
    return trl.DPOTrainer(
        model, args=settings(trl.DPOConfig, folder, **changes), train_dataset=datasets.Dataset.from_list(data),
        processing_class=tokenizer(), peft_config=adapter,
    )  # fmt: skip


def grpo_trainer(model, folder, adapter=None, **changes):
    def reward(completion_ids, **_):
        return [sum(ids) / 100 for ids in completion_ids]

    data = datasets.Dataset.from_list([{"prompt": words(row["input_ids"][:14])} for row in RAGGED[:2]])
    sampling = {"batch": 4, "num_generations": 2, "max_completion_length": 4, "beta": 0.1}
    return trl.GRPOTrainer(
        model, reward, settings(trl.GRPOConfig, folder, **sampling | changes), train_dataset=data,
        processing_class=tokenizer(), peft_config=adapter,
    )  # fmt: skip


both_trainers = pytest.mark.parametrize("make", [plain_trainer, sft_trainer])
preference_trainers = pytest.mark.parametrize("make", [dpo_trainer, grpo_trainer])


def train(trainer):
    """The last step's gradients, and the first log."""
    found = {}

    class Keep(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            found.update({name: x.clone() for name, x in gradients(model).items() if x is not None})

    trainer.add_callback(Keep())
    trainer.train()
    return found, trainer.state.log_history[0]


def one_by_one(stock, rows):
    """Stock's gradients, language loss and indexer loss, from each document alone."""
    counts = [sum(label != -100 for label in row["labels"][1:]) for row in rows]
    totals = torch.zeros(2)
    for row, count in zip(rows, counts, strict=True):
        batch = {name: torch.tensor([values]) for name, values in row.items()}
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
        if stock.config.model_type == GLM:
            losses = torch.stack(dense_losses(stock, batch, pytest.MonkeyPatch()))
        else:
            losses = torch.stack([stock(**batch).loss, torch.zeros(())])
        totals = totals + losses * count / sum(counts)
    (totals[0] + WEIGHT * totals[1]).backward()
    return {name: x for name, x in gradients(stock).items() if x is not None}, *totals.tolist()


@functools.cache
def expected_of_uneven():
    return one_by_one(new_stock(), UNEVEN)


def indexers(found, wanted=True):
    return {name: x for name, x in found.items() if (".indexer." in name) == wanted}


def close(value):
    return pytest.approx(value, rel=1e-4)


def is_patched(model):
    """A patched model refuses to return attention weights."""
    try:
        model(torch.ones(1, 2, dtype=torch.long), output_attentions=True)
    except ValueError as error:
        return "longspan never forms" in str(error)
    return False


@both_trainers
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("late", [False, True], ids=["patched first", "patched in the trainer"])
def test_any_cut_gives_the_same_gradients_and_log(make, batch, late, tmp_path):
    trainer = make(new_stock() if late else new_patched(), tmp_path, batch=batch, accumulation=2 // batch)
    if late:
        longspan.patch(trainer.model, indexer_loss_weight=WEIGHT)
    found, log = train(trainer)
    expected, language, divergence = expected_of_uneven()
    assert_same(found, expected)
    assert log["indexer_loss"] == close(divergence)
    assert log["loss"] == close(language + WEIGHT * divergence * (make is plain_trainer))


@pytest.mark.parametrize("cut", [[UNEVEN], [UNEVEN[:1], UNEVEN[1:]]], ids=["whole", "by row"])
def test_a_loop_of_ones_own_gives_them_too(cut):
    model = new_patched()
    for rows in cut:
        model(**transformers.default_data_collator(rows), num_items_in_batch=2 + 22).loss.backward()
    assert_same(gradients(model), expected_of_uneven()[0])


def summed_loss(output, labels, num_items_in_batch):
    logits, targets = output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / num_items_in_batch


@both_trainers
@pytest.mark.parametrize("option", ["smoothing", "loss function", "fused"])
def test_whoever_computes_the_language_loss(make, option, tmp_path):
    changes = {"smoothing": {"label_smoothing_factor": 0.1}, "loss function": {"loss": summed_loss}, "fused": {}}
    run = functools.partial(make, folder=tmp_path, batch=1, accumulation=2, **changes[option])
    found, log = train(run(new_patched(fused_loss=option == "fused")))
    expected, _, divergence = expected_of_uneven()
    assert_same(found, train(run(new_stock()))[0] | indexers(expected) if option == "smoothing" else expected)
    assert log["indexer_loss"] == close(divergence)


@both_trainers
def test_a_log_is_the_mean_of_its_steps_and_a_short_step_is_a_whole_one(make, tmp_path):
    trainer = make(new_patched(), tmp_path, batch=1, accumulation=3, max_steps=3, logging_steps=2)
    found, log = train(trainer)
    assert_same(found, expected_of_uneven()[0])
    assert log["indexer_loss"] == close(expected_of_uneven()[2])

    for layer in trainer.model.model.layers:  # the third step was never logged, and must not reach the next run
        layer.input_layernorm.weight.data *= 2
    changed = new_stock()
    changed.load_state_dict(trainer.model.state_dict())
    assert train(trainer)[1]["indexer_loss"] == close(one_by_one(changed, UNEVEN)[2])


@both_trainers
@pytest.mark.parametrize("fused", [False, True])
def test_bfloat16_autocast_is_that_of_a_loop_and_comes_off_again(make, fused, tmp_path):
    model, by_hand = new_patched(fused_loss=fused), new_patched()
    trainer = make(model, tmp_path, bf16=True, train_sampling_strategy="sequential")
    found, log = train(trainer)
    batch = transformers.default_data_collator(UNEVEN)
    with torch.autocast("cpu", torch.bfloat16):
        output = by_hand(**batch, use_cache=False)
    output.loss.backward()
    assert log["indexer_loss"] == close(output.aux_loss.item())
    torch.testing.assert_close(indexers(found), indexers(gradients(by_hand)), rtol=2**-7, atol=1e-4)
    unwrapped = trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    if make is sft_trainer:
        with pytest.raises(ValueError, match="has lost its wrappers"):
            unwrapped(**batch)
        longspan.patch(unwrapped, indexer_loss_weight=WEIGHT, fused_loss=fused)
    assert unwrapped(**batch).loss.item() == close(by_hand(**batch).loss.item())


def test_the_trainers_loss_scale_reaches_the_indexers(tmp_path):
    trainer = sft_trainer(model := new_patched(), tmp_path)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=64)
    trainer.current_gradient_accumulation_steps = 1
    trainer.training_step(model, trainer.data_collator(UNEVEN), torch.tensor(2 + 22))
    assert_same(gradients(model), {name: 64 * x for name, x in expected_of_uneven()[0].items()})


@both_trainers
@pytest.mark.parametrize("fused", [False, True])
def test_evaluation(make, fused, tmp_path):
    trainer = make(new_patched(fused_loss=fused), tmp_path)
    _, language, divergence = expected_of_uneven()
    metrics = trainer.evaluate()
    assert metrics["eval_loss"] == close(language + WEIGHT * divergence * (make is plain_trainer))
    if not fused:
        ours, stock = (x.predict(x.eval_dataset).predictions for x in (trainer, make(new_stock(), tmp_path)))
        assert_same({"logits": torch.tensor(ours)}, {"logits": torch.tensor(stock)})


@both_families
@pytest.mark.parametrize("adapted", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize(
    "layout",
    [{"batch": 2, "accumulation": 2}, {"packing": True, "max_length": 40}, {"padding_free": True, "batch": 4}],
    ids=["padded", "packed", "padding-free"],
)
def test_sft_trains_each_document_as_stock_does_alone(family, adapted, layout, tmp_path):
    adapter = lora(family, family == GLM) if adapted else None
    trainer = sft_trainer(new_patched(family), tmp_path, RAGGED, adapter=adapter, **{"max_length": None} | layout)
    stock = new_stock(family)
    if adapted:
        (wrapped := peft.get_peft_model(stock, lora(family, family == GLM))).load_state_dict(trainer.model.state_dict())
        stock = wrapped.get_base_model()
    found, log = train(trainer)
    expected, language, divergence = one_by_one(stock, RAGGED)
    assert_same({name.removeprefix("base_model.model."): x for name, x in found.items()}, expected)
    assert log["loss"] == close(language)
    assert log.get("indexer_loss") == (close(divergence) if family == GLM else None)


@preference_trainers
@both_families
def test_dpo_and_grpo_with_lora_are_stock_but_for_the_indexers(make, family, tmp_path):
    def run(model, **changes):
        torch.manual_seed(0)
        return train(make(model, tmp_path, lora(family, family == GLM), **changes))

    (found, log), (expected, stock_log) = run(new_patched(family)), run(new_stock(family))
    assert all(x.any() for x in found.values())
    assert_same(indexers(found, False), expected)
    assert log["loss"] == pytest.approx(stock_log["loss"], rel=1e-4, abs=1e-6)
    if family == GLM:
        halves, halves_log = run(new_patched(), batch=1 if make is dpo_trainer else 2, accumulation=2)
        assert len(indexers(found)) >= 6
        assert_same(indexers(halves), indexers(found))
        assert halves_log["indexer_loss"] == close(log["indexer_loss"])


@preference_trainers
@both_families
def test_the_reference_that_a_trainer_builds_is_patched(make, family, tmp_path):
    new_stock(family).save_pretrained(tmp_path)
    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, tmp_path, attn_implementation="eager")
    trainer = make(longspan.patch(load(), indexer_loss_weight=WEIGHT if family == GLM else 0), tmp_path)
    assert is_patched(trainer.ref_model)
    found = train(trainer)[0]
    stock = make(load(), tmp_path)
    assert not is_patched(stock.ref_model)
    assert_same(indexers(found, False), train(stock)[0])


@both_families
def test_a_model_named_by_its_path(family, tmp_path):
    new_stock(family).save_pretrained(tmp_path)
    longspan.register()
    loading = {"model_init_kwargs": {"attn_implementation": "longspan", "dtype": torch.float32}}
    trainer = sft_trainer(str(tmp_path), tmp_path, RAGGED, packing=True, max_length=40, **loading)
    assert is_patched(trainer.model)
    found, log = train(trainer)
    assert_same(found, indexers(one_by_one(new_stock(family), RAGGED)[0], False))
    assert "indexer_loss" not in log
    preference = dpo_trainer(str(tmp_path), tmp_path, **loading)
    assert is_patched(preference.model) and is_patched(preference.ref_model)


@pytest.mark.parametrize("trained", ["adapters elsewhere", "the head alone"])
def test_frozen_indexers_are_refused(trained, tmp_path):
    model = new_patched()
    if trained == "the head alone":
        model.model.requires_grad_(False)
    trainer = sft_trainer(model, tmp_path, adapter=lora(GLM) if trained == "adapters elsewhere" else None)
    with pytest.raises(ValueError, match="every indexer is frozen"):
        trainer.train()
    assert model.model.trainer_step is None


def test_the_indexers_train_alone(tmp_path):
    model = new_patched()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".indexer." in name)
    assert_same(train(sft_trainer(model, tmp_path))[0], indexers(expected_of_uneven()[0]))


def test_float16_without_a_scaler_is_refused(tmp_path):
    with pytest.raises(ValueError, match="cannot see the loss scale"):
        sft_trainer(new_patched().half(), tmp_path).train()


def test_data_parallel_is_refused(tmp_path):
    trainer = plain_trainer(model := new_patched(), tmp_path)
    trainer.args._n_gpu = 2
    with pytest.raises(ValueError, match=r"nn\.DataParallel"):
        trainer.training_step(model, transformers.default_data_collator(UNEVEN))


def test_a_call_on_other_rows_than_the_steps_is_refused(tmp_path):
    trainer = plain_trainer(new_patched(), tmp_path)
    trainer.compute_loss = lambda model, inputs, **_: model(inputs["input_ids"][:1]).logits.sum()
    with pytest.raises(ValueError, match="needs labels of shape"):
        trainer.train()


def test_a_run_resumes_from_a_checkpoint_between_two_logs(tmp_path):
    options = {"max_steps": 2, "logging_steps": 2, "save_strategy": "steps", "save_steps": 1}
    train(sft_trainer(new_patched(), tmp_path, **options))
    (trainer := sft_trainer(new_patched(), tmp_path, **options)).train(str(tmp_path / "checkpoint-1"))
    assert trainer.state.log_history[0]["indexer_loss"] == close(expected_of_uneven()[2])


def test_a_copy_made_after_training_is_its_own(tmp_path):
    train(plain_trainer(model := new_patched(), tmp_path))
    other = copy.deepcopy(model)
    model.lm_head.weight.data.zero_()
    assert_same(train(sft_trainer(other, tmp_path))[0], expected_of_uneven()[0])


def on_a_rank(folder):
    rank = str(torch.distributed.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1")
    for make, rows, accumulation in ((plain_trainer, UNEVEN, 1), (sft_trainer, UNEVEN, 1), (sft_trainer, RAGGED, 2)):
        trainer = make(new_patched(), folder, rows, batch=1, accumulation=accumulation, ddp_backend="gloo")
        found, log = train(trainer)
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        expected, _, divergence = one_by_one(new_stock(), rows)
        assert_same(found, expected)
        assert log["indexer_loss"] == close(divergence)


@needs(GLM)
def test_two_processes_give_the_gradients_and_log_of_one(tmp_path):
    launch(2, on_a_rank, tmp_path)


def on_a_rank_of_a_context_group(folder):
    rank = torch.distributed.get_rank()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="4", LOCAL_WORLD_SIZE="4", OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1")
    mesh = torch.distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("context", "data"))
    pair, world = mesh["context"], torch.distributed.group.WORLD
    packing = {"packing": True, "max_length": 40, "batch": 1, "accumulation": 2}
    for make, family, group, rows, layout in (
        (plain_trainer, GLM, pair, UNEVEN, {"batch": 1}),
        (plain_trainer, "llama", world, UNEVEN, {"batch": 1, "accumulation": 2}),
        (sft_trainer, GLM, pair, RAGGED, {"batch": 1, "accumulation": 2}),
        (sft_trainer, GLM, world, RAGGED, packing),
    ):
        trainer = make(new_patched(family, context_group=group), folder, rows, ddp_backend="gloo", **layout)
        found, log = train(trainer)
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        expected, language, divergence = one_by_one(new_stock(family), rows)
        assert_same(found, expected)
        assert log["epoch"] == 1
        assert log["loss"] == close(language + WEIGHT * divergence * (make is plain_trainer))
        assert log.get("indexer_loss") == (close(divergence) if family == GLM else None)

    rows = documents(*[(TOKENS, 3)] * 5)  # Trainer's own mean depends on its batches unless their labels are as many
    for make in (plain_trainer, sft_trainer):
        shared, alone = (
            make(new_patched(context_group=x), folder, rows, batch=1, ddp_backend="gloo") for x in (pair, None)
        )
        unlabelled = [{"input_ids": row["input_ids"]} for row in rows] if make is plain_trainer else shared.eval_dataset
        actual, expected = (
            {"loss": torch.tensor(x.evaluate()["eval_loss"]), "logits": torch.tensor(x.predict(unlabelled).predictions)}
            for x in (shared, alone)
        )
        assert_same(actual, expected)


@needs(GLM)
def test_context_groups_give_the_gradients_log_and_predictions_of_one_process(tmp_path):
    launch(4, on_a_rank_of_a_context_group, tmp_path)
