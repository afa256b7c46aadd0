"""A sink of +inf takes all of its head's probability."""

import pytest
import torch

from tests.support.compare import assert_identical
from tests.support.operators import assert_alike, every_call

SINKS = {"one": [torch.inf], "several": [torch.inf, 1.0, torch.inf]}


@every_call(where=lambda call: call.example.lse)
@pytest.mark.parametrize("sinks", SINKS)
def test_it_gives_zero_output_and_takes_the_gradient_of_lse(call, sinks):
    inputs = call.inputs()
    values = torch.tensor(SINKS[sinks], device=call.site.device)
    inputs["sink"] = values[:, None].repeat(1, inputs["q"].shape[1])
    if call.example.trained:
        call = call._replace(example=call.example._replace(trained=tuple({*call.example.trained, "sink"})))
    results = call.everything(inputs, upstream=torch.ones_like)

    assert (results.pop("result 1") == torch.inf).all()
    if call.example.trained:
        shares = values.isinf() / values.isinf().sum()
        assert_identical(results.pop("gradient of sink"), len(inputs["q"]) * shares[:, None].expand_as(inputs["sink"]))
    assert [name for name, x in results.items() if x.any()] == []


@every_call(where=lambda call: call.example.name.endswith("indexer_loss"))
def test_it_takes_its_head_out_of_the_indexers_target(call):
    inputs = call.inputs()
    sink = torch.tensor([torch.inf, 0.5], device=call.site.device)
    finite = call.everything(inputs | {"sink": sink.clamp(max=1e4)})
    assert finite["result 0"].any()
    assert_alike(call.everything(inputs | {"sink": sink}), finite)
    assert not any(x.any() for x in call.everything(inputs | {"sink": sink + torch.inf}).values())
