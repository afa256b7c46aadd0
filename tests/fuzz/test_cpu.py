"""A slice of the random cases at small sizes, and the report of a failing one."""

import pytest
import torch

import longspan
from tests.fuzz import serving
from tests.fuzz.families import FAMILIES
from tests.support.sites import Site, in_the_interpreter

INTERPRETED = [x for x in FAMILIES if x.number == 1 or (x.number == 3 and x.kind not in serving.KINDS)]


@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_reference(family):
    family.run(Site("reference", "cpu"), cases=2, small=True)


@in_the_interpreter
@pytest.mark.parametrize("family", INTERPRETED, ids=str)
def test_interpreter(family):
    dtype = family.traits().dtype
    dtype = torch.float16 if dtype == torch.bfloat16 else dtype  # which it would truncate to
    family.run(Site("triton", "cpu"), cases=2, small=True, dtype=dtype)


def test_every_failing_case_is_reported_and_can_be_rerun_alone(monkeypatch):
    swiglu = longspan.swiglu
    monkeypatch.setattr(longspan, "swiglu", lambda **arguments: swiglu(**arguments | {"up_bias": 1.0}))
    (family,) = (family for family in FAMILIES if str(family) == "swiglu-0")

    def reports():
        with pytest.raises(pytest.fail.Exception) as failure:
            family.run(Site("reference", "cpu"), small=True)
        return [report.strip() for report in failure.value.msg.split("CASE=")[1:]]

    every = reports()
    assert 1 < len(every) < 20 and all("rows are off" in report and "up_bias = " in report for report in every)
    monkeypatch.setenv("CASE", every[-1].split()[0])
    assert reports() == every[-1:]
