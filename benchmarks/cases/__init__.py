"""Each module has CASES: name -> (default token count, function from a token count to its trials)."""

from benchmarks.cases import (
    attention,
    decoding,
    eager,
    indexer_loss,
    models,
    parallel,
    select_topk,
    serving,
    sparse_attention,
    sparse_mla,
    swiglu,
)

OPERATORS = {
    module.__name__.rpartition(".")[2]: module.CASES
    for module in (
        select_topk,
        sparse_mla,
        sparse_attention,
        indexer_loss,
        attention,
        decoding,
        serving,
        swiglu,
        eager,
        parallel,
        models,
    )
}
# Their calls take seconds, so they run last.
EXPENSIVE = [
    ("parallel", "sparse-1M-8-ranks"),
    ("select_topk", "1M"),
    ("indexer_loss", "dense-160K"),
    ("parallel", "dense-1M-8-ranks"),
]
