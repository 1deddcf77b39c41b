"""The results of workloads, as Markdown."""

import re
import statistics

from bench.peers.workloads import SYNCED, US

NAMES = {
    US: "Tidings",
    SYNCED: "Tidings, synced",
    "jetstream": "JetStream",
    "quix": "Quix Streams",
    "limit": "The limit",
}
UNSYNCED = "Tidings, `fsync: false`"
OWN_COLUMN = ("gazette", "kafka", "jetstream")  # In the table of costs. The rest share one.


def name_of(system):
    return NAMES.get(system, system.capitalize())


def number(value, digits):
    """Large numbers are shortened, since the table is wide and their last digits are noise."""
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if value >= max(10_000, 0.9995 * size):
            return f"{value / size:.3g}{suffix}"
    return f"{value:,.{digits}f}"


def times(ratio):
    return f"{ratio:,.0f}" if ratio >= 9.95 else f"{ratio:.2f}" if ratio >= 0.1 else f"{ratio:.2g}"


def _ranged(summary, write, with_range=True):
    values, median = summary["values"], write(summary["median"])
    if not (with_range and values[1:]):
        return median
    return f"{median} ({write(min(values))}–{write(max(values))})"


def _text(text):
    return re.sub(r"([\\|<*_`\[])", r"\\\1", text)


def _table(headings, rows):
    lines = ["| " + " | ".join(cells) + " |" for cells in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def _measured(workload, figure, system):
    if measured := figure["measured"].get(system):
        return _ranged(measured, lambda value: number(value, figure["digits"]), system == US)
    return "failed" if workload["absent"].get(system, "").startswith("failed") else "not run"


def _target(figure, system):
    if not (target := figure["targets"].get(system)):
        return ""
    bound = number(target["bound"], figure["digits"]) if system == US else f"{target['bound']:g}"
    verdict = {True: ": met", False: ": **missed**", None: ""}[target["met"]]
    return f"{'≤' if figure['lower_is_better'] else '≥'} {bound}{verdict}"


def _comparisons(workload, figure):
    """A row for each peer, after one for our figure alone if that has a target or no peer."""
    systems = dict.fromkeys([*figure["measured"], *workload["absent"], *figure["targets"]])
    peers = [each for each in systems if each != US]
    if US in figure["targets"] or not peers:
        yield "", "", "", _target(figure, US)
    for peer in peers:
        ratio = _ranged(figure["ratios"][peer], times) if peer in figure["ratios"] else ""
        yield name_of(peer), _measured(workload, figure, peer), ratio, _target(figure, peer)


def results_table(workloads):
    rows = []
    for workload in workloads.values():
        title = f"**{_text(workload['title'])}**<br>"
        for figure in workload["figures"].values():
            ours = title + _text(figure["title"]), _measured(workload, figure, US)
            for comparison in _comparisons(workload, figure):
                rows.append([*ours, *comparison])
                title, ours = "", ("", "")
    return _table(["Workload", UNSYNCED, "Peer", "Theirs", "Ours ÷ theirs", "Target"], rows)


def _cost(runs, most):
    if not runs or not runs[0]["cost"]:
        return ""
    cpu_s, peak_mb = (
        statistics.median(sum(side[what] for side in run["cost"].values()) for run in runs)
        for what in ("cpu_s", "peak_mb")
    )
    share = runs[0]["count"] / most
    note = f", for {100 * share:.3g}% of the work" if share < 1 else ""
    return f"{cpu_s:,.1f} s, {peak_mb:,.0f} MB{note}"


def costs_table(workloads):
    """Medians of CPU seconds and of peak memory, for the servers and the client together."""
    columns, rows = (US, *OWN_COLUMN), []
    for workload in workloads.values():
        most = max((runs[0]["count"] for runs in workload["runs"].values()), default=0)
        costs = {system: _cost(runs, most) for system, runs in workload["runs"].items()}
        if any(costs.values()):
            own = [costs.pop(each, "") for each in columns]
            others = "<br>".join(f"{name_of(each)}: {cost}" for each, cost in costs.items())
            rows.append([_text(workload["title"]), *own, others])
    return _table(["CPU time and peak memory", *map(name_of, columns), "Other"], rows)
