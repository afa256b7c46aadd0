"""Checking a call before any collective, by running the operator itself on no tokens.

That does no work, and raises what the real call would: the operator stays the one judge of its arguments.
"""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except (TypeError, ValueError) as error:
        error.add_note("longspan.parallel found this before any collective, with the token axes cut to 0.")
        raise
