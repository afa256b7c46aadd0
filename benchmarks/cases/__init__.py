"""Each module has CASES: name -> (default token count, function from a token count to its trials)."""

from benchmarks.cases import attention, select_topk, sparse_mla, swiglu

OPERATORS = {
    module.__name__.rpartition(".")[2]: module.CASES for module in (select_topk, sparse_mla, attention, swiglu)
}
