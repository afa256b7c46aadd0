"""A torch that lacks the private names in core/torch_private.py gives the same results."""

import ast
from pathlib import Path

import pytest

import longspan
from tests.compile.offline import python_output

SCRIPT = """
import importlib, sys, types
import torch, torch._dynamo, torch.distributed as dist
from torch.autograd import forward_ad

if sys.argv[1] == "without":  # torch itself still needs them, so they are hidden only from longspan's import
    real = importlib.import_module
    importlib.import_module = lambda name, *rest: (types.ModuleType if name.startswith("torch") else real)(name, *rest)
    import longspan
    importlib.import_module = real
import longspan
from longspan.core import torch_private

torch.manual_seed(0)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
q, ids = torch.randn(6, 1, 8, dtype=torch.float64, requires_grad=True), torch.randint(6, (6, 1, 3))
out = longspan.parallel.attention(q, q, q, longspan.parallel.Sharding.contiguous(6), causal=True)
loss = longspan.indexer_loss(q, q[:, 0], q[..., 0], q, q, scale=1.0, indices=ids, head_group=dist.group.WORLD)
(out.sum() + loss.sum()).backward()
with forward_ad.dual_level():
    dual = forward_ad.make_dual(q.detach(), q.grad)
    tangent = forward_ad.unpack_dual(longspan.attention(dual, dual, dual)).tangent
try:
    torch_private.assert_on_device(torch.tensor(False), "refused")
except RuntimeError as error:
    print(torch_private.CAN_BYPASS_DISPATCHER, error, *(x.tolist() for x in (out, loss, q.grad, tangent)))
"""


@pytest.mark.slow
def test_the_results_are_the_same_without_them():
    usual, without = (python_output("-c", SCRIPT, how).splitlines()[-1].split(" ", 1) for how in ("with", "without"))
    assert (usual[0], without[0]) == ("True", "False")
    assert usual[1] == without[1]


def test_no_other_file_names_one():
    root, found = Path(longspan.__file__).parent, []
    for path in sorted({*root.rglob("*.py")} - {root / "core/torch_private.py"}):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
            if isinstance(node, ast.ImportFrom):
                names = [f"{node.module}.{each.name}" for each in node.names]
            for first, *rest in (name.split(".") for name in names):
                private = [part for part in rest if part.startswith("_") and not part.startswith("__")]
                if private and (first in ("torch", "dist", "nn", "forward_ad") or private[-1].endswith("_hooks")):
                    found.append(f"{path.relative_to(root)}: {first}.{'.'.join(rest)}")
    assert found == []
