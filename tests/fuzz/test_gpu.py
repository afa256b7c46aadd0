"""3,040 random cases against the oracles. Rerun one with `CASE=7 pytest tests/fuzz/test_gpu.py::test_family[...]`."""

import pytest

from tests.fuzz.families import FAMILIES
from tests.support.kernels import deadline
from tests.support.sites import Site


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_family(family):
    with deadline(300):
        family.run(Site(family.traits().backend, "cuda"))
