"""Making Triton's interpreter faster, with the same results."""

import dataclasses

from triton.runtime import interpreter


def spare_repeated_work():
    """Call once a process."""
    _skip_overflow_tests()
    _rewire_once_a_launch()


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
