"""Type hints that the public functions share."""

from typing import TYPE_CHECKING, Any, TypeAlias

from torch import Tensor

# A flag such as `return_lse` decides which. `help()` shows both, and type checkers let a caller use either.
if TYPE_CHECKING:
    TensorOrPair: TypeAlias = Any
else:
    TensorOrPair = Tensor | tuple[Tensor, Tensor]
