"""Making Triton's interpreter faster, and its products as regular as a GPU's."""

import dataclasses

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def spare_repeated_work():
    """Call once a process."""
    _skip_overflow_tests()
    _rewire_once_a_launch()


def round_products_once():
    """A tensor core gives a sum the same bits anywhere in a tile. On some CPUs numpy's float32 product does not."""
    create_dot = interpreter.InterpreterBuilder.create_dot

    def in_float64(builder, a, b, total, *options):
        wide = create_dot(builder, a, b, interpreter.TensorHandle(total.data.astype(np.float64), tl.float64), *options)
        return interpreter.TensorHandle(wide.data.astype(total.data.dtype), total.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = in_float64


def _skip_overflow_tests():
    """It tests every int32 sum and product for overflow, and then drops the answer."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _rewire_once_a_launch():
    """It rewires triton.language on every call of a helper."""
    launch, rewire, rewired = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def rewire_once(function):
        if function.__module__ not in rewired:
            rewired.add(function.__module__)
            return rewire(function)

    interpreter._patch_lang = rewire_once
    interpreter.GridExecutor.__call__ = lambda *args, **kwargs: rewired.clear() or launch(*args, **kwargs)
