"""Deleting fragments on purpose. Every call blocks."""

from collections.abc import Callable, Sequence

from ..protocol.fragments import Cut, Fragment, Inventory, Marker, marker_key
from .bucket import list_files, list_markers, write_marker
from .stores import open_store


def prune(
    stores: Sequence[str],
    journal: str,
    cut: Cut,
    *,
    dry_run: bool,
    mark: bool = True,
    permit: Callable[[], None] = lambda: None,
) -> list[Fragment]:
    """Delete the files that `cut` chooses, and return them.

    The marker comes first and hides them, so a prune that is interrupted leaves no hole without a
    reason, and the same one again deletes what is left. `permit` raises if nothing may be changed.
    """
    files, markers = list_files(stores, journal), list_markers(stores, journal)
    chosen = cut.choose(Inventory(files, markers).fragments)
    pruned = [marker for marker in markers if marker.kind == "pruned"]
    # Joined with its neighbours, or retention would leave a marker for each of its passes.
    spans = _joined([*pruned, *(Marker("pruned", file.begin, file.end) for file in chosen)])
    # A hidden file must meet the cut too, for someone may have put it back from a copy.
    hidden = Inventory(markers=spans).is_pruned
    doomed = [file for file in files if hidden(file.begin, file.end) and cut.choose([file])]
    if not dry_run and (doomed or set(spans) != set(pruned)):
        permit()
        for marker in spans if mark else ():
            if marker not in pruned:
                write_marker(stores[0], journal, marker)
        for file in doomed:
            open_store(file.store).delete(file.key)
        for marker in set(pruned) - set(spans) if mark else ():
            open_store(stores[0]).delete(marker_key(journal, marker))
    return sorted(doomed, key=lambda file: file.begin)


def _joined(markers: Sequence[Marker]) -> list[Marker]:
    joined: list[Marker] = []
    for marker in sorted(markers, key=lambda each: each.begin):
        if joined and marker.begin <= joined[-1].end:
            joined[-1] = Marker("pruned", joined[-1].begin, max(joined[-1].end, marker.end))
        else:
            joined.append(marker)
    return joined
