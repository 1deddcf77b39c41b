"""From runs to ratios and verdicts, as plain data for JSON and for the printed table."""

import statistics

from rich.table import Table
from rich.text import Text

from bench.peers.workloads import US
from bench.report import show, spread

FORMAT_VERSION = 1
STOLEN_MAX = 0.03


def summary(values):
    return {"median": statistics.median(values), "values": values}


def judge(name, figure, runs):
    """Runs are paired by round, so that a drift of the machine cancels out."""
    values = {system: [run["figures"][name] for run in each] for system, each in runs.items()}
    ratios = {
        peer: summary([ours / theirs for ours, theirs in zip(values[US], each, strict=True)])
        for peer, each in values.items()
        if peer != US and US in values
    }
    measured = {system: summary(each) for system, each in values.items()}
    targets = {}
    for system, bound in figure.targets.items():
        met = None
        if judged := (measured if system == US else ratios).get(system):
            met = judged["median"] <= bound if figure.lower_is_better else judged["median"] >= bound
        targets[system] = {"bound": bound, "met": met}
    return figure._asdict() | {"measured": measured, "ratios": ratios, "targets": targets}


def conclude(workload, runs, absent):
    """`runs` has the systems that finished every round, and `absent` why the others did not."""
    figures = {name: judge(name, figure, runs) for name, figure in workload.figures.items()}
    return {"title": workload.title, "figures": figures, "runs": runs, "absent": absent}


def missed(result):
    targets = (each for figure in result["figures"].values() for each in figure["targets"].values())
    return sum(target["met"] is False for target in targets)


def _verdict(figure, system):
    if not (target := figure["targets"].get(system)):
        return "", ""
    bound = f"{target['bound']:,.0f}" if system == US else f"{target['bound']:g}"
    outcome = {True: "met", False: "missed", None: ""}[target["met"]]
    return f"{'≤' if figure['lower_is_better'] else '≥'} {bound}", outcome


def _costs(runs):
    def medians(what, digits):
        sides = ([run["cost"][side][what] for run in runs] for side in ("servers", "client"))
        return " + ".join(f"{statistics.median(side):,.{digits}f}" for side in sides)

    return (medians("cpu_s", 1), medians("peak_mb", 0)) if runs and runs[0]["cost"] else ("", "")


def print_result(result):
    runs, absent = result["runs"], result["absent"]
    headings = "", "Measured", "Ours ÷ theirs", "Target", "", "CPU s", "Peak MB"
    table = Table(result["title"], *headings, box=None)
    for number, figure in enumerate(result["figures"].values()):
        for line, system in enumerate([*runs, *absent]):
            measured, ratio = figure["measured"].get(system), figure["ratios"].get(system)
            table.add_row(
                "" if line else figure["title"],
                system,
                spread(measured["values"], figure["digits"]) if measured else "",
                spread(ratio["values"], 3 if ratio["median"] < 0.1 else 2) if ratio else "",
                *_verdict(figure, system),
                *_costs(None if number else runs.get(system)),
            )
    notes = [f"{system}: {why}" for system, why in absent.items()]
    most = max((each[0]["count"] for each in runs.values()), default=0)
    notes += [
        f"{system}: given {each[0]['count']:,} of the {most:,}, and its costs are for those"
        for system, each in runs.items()
        if each[0]["count"] < most
    ]
    notes += [
        f"{system}: the host took {stolen:.0%} of the cores' time from a run, so measure again"
        for system, each in runs.items()
        if (stolen := max(run.get("stolen", 0) for run in each)) > STOLEN_MAX
    ]
    show(table, *(Text(f" {note}") for note in notes))
