"""Writes the docs' table of families from the code's: `python -m tests.integrations.transformers.family_table`."""

import ast
import re
from pathlib import Path

from longspan.integrations.transformers import families

PAGE = Path(__file__).parents[3] / "docs" / "transformers.md"
HEADER = "| `model_type` | Indexer | What is particular to it | Oldest transformers |\n| --- | --- | --- | --- |\n"


def summary(module):
    """The first line of a family's file."""
    source = Path(families.__file__).with_name(f"{module.lstrip('.')}.py").read_text()
    return ast.get_docstring(ast.parse(source)).splitlines()[0]


def page_text():
    groups = {}
    for name, family in families.FAMILIES.items():
        cells = "Yes" if family.sparse else "No", summary(family.module), ".".join(map(str, family.oldest))
        groups.setdefault(cells, []).append(f"`{name}`")
    rows = [(", ".join(names), *cells) for cells, names in groups.items()]
    rows += [(f"`{name}`", "Yes", f"**Refused**: {reason}.", "") for name, reason in families.REFUSED.items()]
    table = HEADER + "".join(f"| {' | '.join(row)} |\n" for row in rows)
    text, count = re.subn(r"^\| `model_type` \|.*\n(\|.*\n)*", lambda _: table, PAGE.read_text(), flags=re.M)
    assert count == 1, "the page must have one table that begins with `model_type`"
    return text


if __name__ == "__main__":
    PAGE.write_text(page_text())
