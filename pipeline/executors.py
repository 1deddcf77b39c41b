"""What a Spark cluster's executors need from the driver, and what they can do in its place."""

import atexit
import functools
import os
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Final

from pyspark.sql import SparkSession

from .sources import Source, list_sources
from .summaries import Span, Summaries, Summary

TOKEN_VARIABLE: Final = "TIDINGS_AUTH_TOKEN"
SUMMARIES_PER_TASK: Final = 4


def is_local(spark: SparkSession) -> bool:
    return str(spark.sparkContext.master).partition("[")[0] == "local"


def equip(spark: SparkSession) -> None:
    context = spark.sparkContext
    if token := os.environ.get(TOKEN_VARIABLE):
        context.environment[TOKEN_VARIABLE] = token  # It travels in tasks, and is in no setting.
    if not is_local(spark):
        context.addPyFile(str(_packed_code()))


@functools.cache
def _packed_code() -> Path:
    folder, package = Path(tempfile.mkdtemp(prefix="tidings-code-")), Path(__file__).parents[1]
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with zipfile.ZipFile(folder / "tidings.zip", "w") as archive:
        for parent, _, names in os.walk(package, followlinks=True):
            for path in (Path(parent, name) for name in names if name.endswith(".py")):
                archive.write(path, path.relative_to(package.parent))
    return folder / "tidings.zip"


def summarise_on_executors(spark: SparkSession, address: str, selector: str, null: str) -> int:
    """Fill the cache that planning would otherwise fill from the driver. Returns how many."""
    summaries = Summaries(infer=True, null=null)
    spans = (
        (source.narrow(part.begin, part.end), Span(part.begin, part.end))
        for source in list_sources(address, selector, tail=False, skip_gaps=True)
        for part in source.parts
    )
    missing = [pair for pair in spans if summaries.cached(*pair) is None]
    if missing:
        tasks = spark.sparkContext.parallelize(missing, -(-len(missing) // SUMMARIES_PER_TASK))
        found = tasks.map(functools.partial(_summarise, summaries)).collect()
        for pair, summary in zip(missing, found, strict=True):
            summaries.keep(*pair, summary)
    return len(missing)


def _summarise(summaries: Summaries, pair: tuple[Source, Span]) -> Summary:
    return summaries.make(*pair)
