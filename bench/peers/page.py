"""Puts the figures of `make bench ARGS="peers --json FILE"` into the page, and draws its chart."""

import argparse
import json
import sys
from pathlib import Path

from bench.peers.results import FORMAT_VERSION
from bench.peers.tables import costs_table, results_table
from bench.peers.workloads import WORKLOADS

PAGE = Path(__file__).parents[2] / "docs/benchmarks.md"


def fill(page, section, text):
    """The page, with `text` in place of what stood between the section's markers."""
    begin, end = f"<!-- {section} -->", f"<!-- end of {section} -->"
    if not (page.count(begin) == page.count(end) == 1 and page.index(begin) < page.index(end)):
        raise ValueError(f"the page must have `{begin}` and then `{end}`, once each")
    return f"{page.partition(begin)[0]}{begin}\n\n{text}\n\n{end}{page.partition(end)[2]}"


def rewrite(page, workloads):
    return fill(fill(page, "results", results_table(workloads)), "costs", costs_table(workloads))


def load(path):
    try:
        document = json.loads(path.read_bytes())
    except ValueError:
        document = None
    if not isinstance(document, dict) or document.get("format") != FORMAT_VERSION:
        raise ValueError(f"{path} is not in format {FORMAT_VERSION}: give what `--json` now writes")
    if not document["workloads"]:
        raise ValueError(f"{path} has no workload yet: let the benchmark finish one")
    if document["quick"]:
        print(f"warning: {path} is from `--quick`, and its figures mean little", file=sys.stderr)
    return document["workloads"]


def merge(paths):
    """A later file's workload replaces an earlier one's. They come in the benchmark's own order."""
    found = {name: workload for path in paths for name, workload in load(path).items()}
    return {name: found[name] for name in (*WORKLOADS, *found) if name in found}


def main():
    from bench.peers.chart import draw  # Only this needs the `bench` extra.

    parser = argparse.ArgumentParser(prog="python -m bench.peers.page", description=__doc__)
    usage = "what `--json` wrote. Later files add to, or replace, the workloads of earlier ones"
    parser.add_argument("results", type=Path, nargs="+", help=usage)
    parser.add_argument("--page", type=Path, default=PAGE, help="the chart goes beside it")
    options = parser.parse_args()
    chart = options.page.with_suffix(".svg")
    try:
        workloads = merge(options.results)
        page = rewrite(options.page.read_text("utf-8"), workloads)
        draw(workloads, chart)
        options.page.write_text(page, "utf-8")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
