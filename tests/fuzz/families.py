"""Every family, the kinds interleaved so that parallel workers get equal shares of the slow ones."""

from tests.fuzz import attention, elementwise, selector, serving, sparse
from tests.fuzz.draws import Family

KINDS = [*sparse.KINDS, *attention.KINDS, *selector.KINDS, *serving.KINDS, *elementwise.KINDS]
FAMILIES = sorted(
    (Family(kind, number) for kind in KINDS for number in range(kind.families)),
    key=lambda family: family.number / family.kind.families,
)
