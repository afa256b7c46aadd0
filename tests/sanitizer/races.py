"""Reading racecheck's reports, and the ones that are understood."""

import collections
import linecache
import re
from pathlib import Path
from typing import NamedTuple

_ACCESS = re.compile(r"(\w+) access at (?:0x\w+ in )?(\w+)?(?:\+0x\w+)?(?: in (\S+?):(\d+))?(?: \[(\d+) hazard)?")


class Race(NamedTuple):
    kernel: str
    kind: str  # "Error: Write/Read", "Warning: Write/Write", ...
    first: str  # "file.py:line: its source"
    second: str

    def __str__(self):
        return f"{self.kernel} {self.kind}\n      {self.first}\n      {self.second}"


class Explanation(NamedTuple):
    """Patterns to search for in a race's fields. Matching on source text outlasts moved lines."""

    kernel: str
    kind: str
    first: str
    second: str
    reason: str

    def covers(self, race):
        return all(re.search(pattern, field) for pattern, field in zip(self, race, strict=False))


_HANDOVER = r"def _\w+_kernel\(|gl\.warp_specialize\("
# Where a kernel chooses among sets of roles, or returns early, the compiler gives that line to the same code.
_CHOICE = r": (if CONSUMERS == 2:|if turnstiles is not None:|if steps is None:|return)( \||$)"
EXPLAINED = [
    Explanation(
        r"_(for|back)ward_kernel", "", _HANDOVER, f"{_HANDOVER}|{_CHOICE}",
        "The compiler's own code hands each warp its role and arguments through shared memory. The machine code has a "
        "barrier of the whole program between every such write and read, which racecheck misses for some warps. "
        "A kernel of a few lines with `warp_specialize` draws the same report.",
    ),
    Explanation(
        "_forward_kernel", "", r"shared_factors\.(load|store)", r"shared_factors\.(load|store)",
        "Sparse MLA's row factors. In the machine code every warp waits for `filled` before its reads, and for "
        "`emptied` before its writes, and each arrival follows its role's barrier. The reports name single warps of a "
        "few programs, and results under racecheck are bitwise those without it.",
    ),
    Explanation(
        "_backward_kernel", "Read/Write", r"handover\.buffers\.load", r"handover\.buffers\.store",
        "Attention's weights at 256 features. In the machine code the key side's reads come before a barrier of its "
        "role, after which one thread arrives on `emptied`, and every warp of the value side waits for that before it "
        "writes.",
    ),
]  # fmt: skip


def _place(file, line, sources):
    """racecheck may give a file's bare name, which several modules can share."""
    if file is None:
        return "unknown line"
    name = Path(file).name
    paths = [file] if Path(file).is_absolute() else [str(path) for path in sources if path.name == name]
    return f"{name}:{line}: {' | '.join(linecache.getline(path, int(line)).strip()[:70] for path in paths)}".strip()


def races_in(output, sources=()):
    """Hazard counts by race. A report names one access, then each access that conflicts with it."""
    races, first = collections.Counter(), None
    for text in output.splitlines():
        if (access := _ACCESS.search(text)) is None:
            continue
        action, kernel, file, line, hazards = access.groups()
        place = _place(file, line, sources)
        if "Race reported" in text:
            severity = re.search(r"(\w+): .*Race reported", text)
            first = (kernel or "unknown", f"{severity[1] if severity else 'Hazard'}: {action}", place)
        elif first is not None:
            races[Race(first[0], f"{first[1]}/{action}", first[2], place)] += int(hazards or 1)
    return races
