"""`python -m tests.compile.lengths` prints each kernel that a new length would compile again on an H100."""

from tests.compile.offline import pretend, stop_after_the_front_end
from tests.support.operators import EXAMPLES, Call
from tests.support.sites import Site

if __name__ == "__main__":
    compiled = pretend("sm_90")
    stop_after_the_front_end()
    for example in EXAMPLES:
        for backend in ("triton", "hopper")[: 1 + example.hopper]:
            call = Call(example, Site(backend, "cpu"))
            compiled.clear()
            for tokens in (1, 16, 17, 80, 81, 2000):
                call.everything(call.inputs(tokens))
            known = len(compiled)
            assert known, f"{example.name} launched no kernel"
            for tokens in range(1, 1400, 7):
                call.everything(call.inputs(tokens))
            for kernel in compiled[known:]:
                print(example.name, backend, kernel.name)
