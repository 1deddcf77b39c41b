"""Tells a last row of totals, or a note, which would count twice or turn a column into text."""

from collections.abc import Callable, Iterable
from typing import Final

import numpy as np
import pyarrow as pa

from .cells import Cells, Row, blank
from .numbers import Numbers
from .plans import Plan
from .row_signs import TOTAL

SUMMED_MIN: Final = 3  # Fewer numbers add up to the next by chance.


def is_footer(row: Row, plans: list[Plan], cells: Callable[[], Iterable[Cells]]) -> bool:
    if len(plans) < 2:
        return False
    at, first = min(row.filled, default=0), plans[0].position
    label = TOTAL.match(row.cells[at])
    for plan in plans:
        column = plan.column
        spoils = column.nearly_typed and max(column.misfits.values()).line == row.line
        if spoils and plan.position == at and (label or row.filled == {first}):
            return True
    numeric = [plan for plan in plans if isinstance(plan.reading, Numbers)]
    if not numeric or not (label or at > first):
        return False
    if label:
        return label[0] == row.cells[at] or _adds_up(numeric, cells(), 1)
    unlabelled = sum(int(blank(each.columns[first]).sum()) for each in cells())
    return unlabelled == 1 and _adds_up(numeric, cells(), SUMMED_MIN)


def _adds_up(plans: list[Plan], batches: Iterable[Cells], least: int) -> bool:
    """Whether some last number is the sum of at least so many above it, zeros aside."""
    sums, lasts, counts = np.zeros((3, len(plans)))
    with np.errstate(all="ignore"):
        for cells in batches:
            for index, plan in enumerate(plans):
                floats = plan.values(cells).cast(pa.float64(), safe=False).fill_null(0).to_numpy()
                sums[index] += floats.sum()
                lasts[index], counts[index] = floats[-1], counts[index] + np.count_nonzero(floats)
        same = np.isclose(sums, 2 * lasts, rtol=1e-9, atol=0) & np.isfinite(sums)
    return bool((same & (lasts != 0) & (counts > least)).any())
