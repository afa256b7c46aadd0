"""Type hints that the public functions share."""

from typing import TYPE_CHECKING, Any, TypeAlias

from torch import Tensor

# A result that is a pair under a flag such as `return_lse`. `help()` shows both forms, and type checkers allow either.
if TYPE_CHECKING:
    TensorOrPair: TypeAlias = Any
else:
    TensorOrPair = Tensor | tuple[Tensor, Tensor]
