"""The drop-ins have no `backend` argument, so their tests steer the operators' own choice."""

import warnings

import pytest

from longspan.core import kernels, replay
from longspan.ops.pages import batch
from tests.support.sites import site_params

# For cases that give the kernels nothing new, where the interpreter would only cost time.
not_interpreted = pytest.mark.parametrize(
    "site", [each for each in site_params("reference", "triton") if each.id != "triton-cpu"]
)


@pytest.fixture(autouse=True)
def on_the_sites_backend(request, monkeypatch):
    """A "triton" site gets the kernels that `backend=None` chooses on a GPU, and may not fall back."""
    site = getattr(request.node, "callspec", None) and request.node.callspec.params.get("site")
    if site:
        for module in (kernels, batch):
            monkeypatch.setattr(module, "wants_reference", lambda backend, device: site.backend == "reference")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*falls back")
        yield


def treat_as_a_gpu(monkeypatch):
    """Values in tensors are then clamped, not checked."""
    monkeypatch.setattr(replay, "on_host", lambda tensor: False)
