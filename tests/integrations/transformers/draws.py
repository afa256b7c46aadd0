"""One seed's model, adapter and batch for the differential test."""

import random
from dataclasses import dataclass

import peft
import torch
from torch import nn

from longspan.integrations.transformers.families import FAMILIES
from tests.integrations.transformers.models import VOCABULARY, stock_model

POSITIONS = {
    "absent": lambda slots, mask: None,
    "counted": lambda slots, mask: (mask.cumsum(1) - 1).clamp(min=0),
    "fractional": lambda slots, mask: slots / 2,
    "repeated": lambda slots, mask: slots // 2,
    "jumping": lambda slots, mask: slots + 5 * (slots // 7),
    "shuffled": lambda slots, mask: torch.rand(slots.shape).argsort(1),
    "reversed": lambda slots, mask: slots.flip(1),
}
PROMPTS = {"prefix": peft.PrefixTuningConfig, "prompt": peft.PromptTuningConfig}
VIRTUAL_TOKENS = 3


@dataclass
class Draw:
    family: str
    rows: int
    length: int
    padding: str
    packing: str | None
    positions: str
    cache: str | None  # "own" is the one that the model makes; the other kinds are filled in steps
    adapter: str | None
    reentrant: bool | None  # how layers are checkpointed, if they are
    autocast: bool
    fused_loss: bool
    blocks: bool  # whether a DSA model takes the path of long inputs

    @property
    def stepped(self):
        return self.cache in ("dynamic", "static")


def draw(seed):
    """Even seeds go round the table. Odd ones go round the families that have code of their own."""
    torch.manual_seed(seed)
    pick = random.Random(seed).choice
    names = [name for name, family in FAMILIES.items() if seed % 2 == 0 or family.has_own_code]
    case = Draw(
        family=names[seed // 2 % len(names)],
        rows=pick([1, 2, 3]),
        length=pick(range(16, 30)),
        padding=pick(["no mask", "no mask", "none", "left", "right", "inside", "scattered"]),
        packing=pick([None] * 5 + ["positions", "offsets", "mask"]),
        positions=pick(list(POSITIONS)),
        cache=pick([None, None, None, "own", "own", "dynamic", "dynamic", "static"]),
        adapter=pick([None, None, None, "lora", "dora", "ia3", "lora by row", "activated lora", *PROMPTS]),
        reentrant=pick([None, None, False, True]),
        autocast=pick([False] * 5 + [True]),
        fused_loss=pick([False, True]),
        blocks=pick([False, False, True]),
    )
    if case.adapter == "prompt" and "ple_layer_ids" in FAMILIES[case.family].tiny:  # n-grams need every token's id
        case.adapter = None
    if case.adapter in PROMPTS:  # PEFT has its own positions and cache then, and knows no documents
        case.packing, case.cache = None, case.cache and "own"
    if case.adapter == "activated lora":  # it looks for its tokens in each call's whole rows
        case.packing, case.cache = None, case.cache and "own"
    if case.adapter == "prefix" and case.family in ("deepseek_v3", "glm4_moe_lite", "mimo_v2_flash", "glm5_next"):
        case.adapter = "prompt"  # PEFT's prefix has the wrong shape for their caches, in stock too
    if case.adapter == "activated lora" and case.family in ("deepseek_v3", "glm4_moe_lite"):
        case.adapter = "lora"  # it cannot take the four axes that their stock layers give kv_b_proj
    if case.stepped or case.adapter in ("lora by row", "activated lora", "prefix"):  # stock cannot checkpoint these
        case.reentrant = None
    if case.reentrant and case.family == "mistral_large4":  # stock's gradients are then wrong
        case.reentrant = False
    return case


@dataclass
class Batch:
    ids: torch.Tensor
    mask: torch.Tensor
    positions: torch.Tensor | None
    labels: torch.Tensor
    documents: torch.Tensor  # each slot's number in its row, from 1
    steps: list[slice]


def _some(count, low, high):
    return (low + torch.randperm(high - low)[:count]).sort().values.tolist()


def batch_of(case):
    slots = torch.arange(case.length).repeat(case.rows, 1)
    # A token that came twice at one position would tie in the selector, where stock's choice is arbitrary.
    ids = torch.stack([1 + torch.randperm(VOCABULARY - 1)[: case.length] for _ in slots])
    mask, first_slots = torch.ones_like(slots), torch.zeros_like(slots)
    for row in range(case.rows):
        pads, start = _some(1, 0, 8)[0], _some(1, 1, case.length - 8)[0]
        places = {"left": slice(pads), "right": slice(case.length - pads, None), "inside": slice(start, start + pads)}
        mask[row, (places | {"scattered": _some(pads, 0, case.length)}).get(case.padding, [])] = 0
        if case.packing:
            real = mask[row].nonzero()[:, 0]
            first_slots[row, real[_some(_some(1, 1, 4)[0], 1, len(real))]] = 1
    if case.adapter == "activated lora":
        ids[:, case.length // 2] = 0

    positions = POSITIONS[case.positions](slots, mask)
    if case.packing == "positions":
        before = mask.cumsum(1) - mask
        positions = before - (before * first_slots).cummax(1).values
    edges = [0, *_some(_some(1, 1, 6)[0] * case.stepped, 1, case.length), case.length]
    if case.stepped:
        edges = sorted({*edges, case.length - 1})  # a decoding step
    counted = (mask * mask.roll(1, 1) * (1 - first_slots)).bool()
    counted[:, edges[:-1]] = False
    steps = list(map(slice, edges, edges[1:]))
    return Batch(ids, mask, positions, ids.where(counted, -100), 1 + first_slots.cumsum(1), steps)


def model_of(case):
    """Under autocast every key and expert is chosen and nothing clamped: a flipped choice would swamp the rest."""
    model = stock_model(case.family)
    if case.autocast:
        config = model.config.get_text_config()
        everything = {
            "index_topk": 64,
            "indexer_budget": 63,
            "swiglu_limit": 1e3,
            "num_experts_per_tok": getattr(config, "num_local_experts", 4),
        }
        model = stock_model(case.family, **{k: x for k, x in everything.items() if hasattr(config, k)})
    return model


def targets_of(model):
    """Some of the linear layers whose calls a patch may change: attention's, the indexers' and the head."""
    layers = [name for name, module in model.named_modules() if type(module) is nn.Linear]
    layers = [name for name in layers if name == "lm_head" or (".self_attn." in name and "_tower." not in name)]
    kinds = sorted({name.split(".")[-1] for name in layers})
    return sorted({"o_proj" if "o_proj" in kinds else "o_b_proj", *(kind for kind in kinds if torch.rand(()) < 0.5)})


def adapted(model, method, targets):
    """The same call gives the same weights, none of which leaves the model as it was."""
    if method is None:
        return model
    torch.manual_seed(0)
    if method in PROMPTS:
        config = PROMPTS[method](task_type="CAUSAL_LM", num_virtual_tokens=VIRTUAL_TOKENS)
    elif method == "ia3":
        config = peft.IA3Config(task_type="CAUSAL_LM", target_modules=targets, feedforward_modules=targets[::2])
    else:
        options = {"dora": {"use_dora": True}, "activated lora": {"alora_invocation_tokens": [0]}}.get(method, {})
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=2, target_modules=targets, **options)
    model = peft.get_peft_model(model, config)
    if method == "lora by row":
        model.add_adapter("other", config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name or "ia3_" in name:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model
