"""Without a GPU the kernels run in Triton's interpreter. With one, `-m gpu` selects what runs on it."""

import os

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS asks for this under deterministic algorithms
torch.set_num_threads(1)  # pytest-xdist already fills the cores
pytest.register_assert_rewrite("tests.support")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


def pytest_sessionstart():
    if not torch.cuda.is_available():
        from tests.support.interpreter import round_products_once, spare_repeated_work

        spare_repeated_work()
        round_products_once()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if parameters.get("site") == ("triton", "cpu") and parameters.get("dtype") == torch.bfloat16:
        pytest.skip("the interpreter truncates to bfloat16 where a GPU rounds")


@pytest.fixture(autouse=True)
def seeded_and_poisoned(monkeypatch):
    """Fill fresh buffers with NaN or a wild integer, so that an unwritten slot cannot pass by luck."""
    torch.manual_seed(0)
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *args, **kwargs):
        tensor = new_empty(self, *args, **kwargs)
        if type(tensor) is torch.Tensor and not torch.compiler.is_compiling():
            tensor.fill_(torch.nan if tensor.is_floating_point() else 0x7F if tensor.itemsize == 1 else 0x7F7F7F7F)
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.fixture(autouse=True)
def no_tapes():
    """A test may patch what an earlier one's calls were recorded with."""
    from longspan.core import replay

    replay.forget()


@pytest.fixture(autouse=True)
def gpu_memory_returned():
    """Parallel workers share one GPU, so none may keep a large test's memory."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture
def much_gpu_memory():
    from tests.support.memory import large_allocation

    with large_allocation("cuda", 30):
        yield
