"""Changing a named tuple in code that may be compiled."""

from typing import Any, NamedTuple, TypeVar

Record = TypeVar("Record", bound=NamedTuple)


def replaced(record: Record, **changes: Any) -> Record:
    """`record._replace(**changes)`, whose result torch 2.11 loses at a graph break."""
    kind: Any = type(record)
    return kind(**dict(zip(record._fields, record, strict=True)) | changes)
