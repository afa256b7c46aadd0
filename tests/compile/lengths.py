"""`python -m tests.compile.lengths` prints each kernel that a new length would compile again on an H100.

In the paged examples, a length also sets the table's width and the cache's size.
"""

import torch

from tests.compile.offline import pretend, stop_after_the_front_end
from tests.support.operators import CLASSES, EXAMPLES, IN_FULL, Call
from tests.support.sites import Site

LENGTHS = range(1, 1400, 7)
# A brief example takes every tenth length. Unless it is one of these, it shares all its new kernels with another.
BRIEF = ("paged_select_topk_fp8", "write_index_keys_fp8", "invariant_paged_attention")

if __name__ == "__main__":
    torch.set_num_threads(1)  # pytest-xdist already fills the cores
    compiled = pretend("sm_90")
    stop_after_the_front_end()
    for example in EXAMPLES:
        if example.brief and not IN_FULL and example.name not in BRIEF:
            continue
        for backend in ("triton", "hopper")[: 1 + example.hopper]:
            call = Call(example, Site(backend, "cpu"))
            compiled.clear()
            for tokens in CLASSES + example.classes:
                call.everything(call.inputs(tokens))
            known = len(compiled)
            assert known, f"{example.name} launched no kernel"
            for tokens in LENGTHS[:: 10 if example.brief and not IN_FULL else 1]:
                call.everything(call.inputs(tokens))
            for kernel in compiled[known:]:
                print(example.name, backend, kernel.name)
