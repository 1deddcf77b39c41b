"""Spark sessions that can read journals: the user's own, or a quiet one on this machine."""

import atexit
import contextlib
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Final

import pyspark
from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkRuntimeError
from pyspark.java_gateway import launch_gateway
from pyspark.logger import PySparkLogger
from pyspark.sql import SparkSession

from ..cluster.discovery import find_address
from ..cluster.programs import program
from ..protocol.errors import ProgramError
from .data_source import Journals

JAVA_EXIT_WAIT_S: Final = 15.0
LOG_TAIL_CHARS: Final = 1500
# Spark loads 20,000 classes as it starts. With less room for them, Java collects again and again.
JAVA_OPTIONS: Final = "-XX:MetaspaceSize=256m"


def register(spark: SparkSession, address: str | None = None) -> None:
    """Make `spark.read.format("tidings")` read the cluster at `address`."""
    spark.dataSource.register(type("Journals", (Journals,), {"address": find_address(address)}))


def start_spark(address: str | None = None, conf: Mapping[str, str] | None = None) -> SparkSession:
    """A session on this machine's cores that reads the cluster at `address`. End it with `stop()`.

    It listens on loopback only, has no UI, prints no log and leaves no file behind. `conf` adds
    to or overrides its settings. If this process has a session already, that one is used.
    """
    address = find_address(address)
    settings = {
        "spark.master": "local[*]",
        "spark.app.name": "tidings",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.memory": "2g",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.catalogImplementation": "in-memory",
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.shuffle.partitions": str(8 * (os.cpu_count() or 1)),
        **(conf or {}),
    }
    # Spark's workers must be this interpreter, which is the one that has Tidings.
    with _environment({"PYSPARK_PYTHON": sys.executable}):
        if SparkContext._gateway is None:
            gateway = _launch_java(settings)
            SparkContext._ensure_initialized(gateway=gateway)
        builder = SparkSession.builder
        if SparkContext._active_spark_context is None:
            builder = builder.config(map=dict(settings))
        spark = builder.getOrCreate()
    # These print, as JSON and with Java's stack, each error that is also raised.
    for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):
        PySparkLogger.getLogger(name).setLevel(logging.CRITICAL)
    register(spark, address)
    return spark


class _WithoutFork(dict[str, Any]):
    """Options for `Popen` that refuse the `preexec_fn` by which PySpark keeps Ctrl-C from Java.

    It would make `Popen` run the fork handlers, and gRPC's can crash the child. A session of its
    own keeps Ctrl-C away as well.
    """

    def __setitem__(self, name: str, value: Any) -> None:
        if name != "preexec_fn":
            super().__setitem__(name, value)


def _launch_java(settings: Mapping[str, str]) -> Any:
    """Start Spark's JVM with its output and all its files in a folder that goes when we exit."""
    java = program("java")
    scratch = Path(tempfile.mkdtemp(prefix="tidings-spark-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    conf = SparkConf(loadDefaults=False)
    conf.set("spark.sql.warehouse.dir", str(scratch / "warehouse"))
    conf.set("spark.local.dir", str(scratch))
    conf.set("spark.driver.defaultJavaOptions", f'{JAVA_OPTIONS} "-Djava.io.tmpdir={scratch}"')
    conf.setAll(list(settings.items()))
    environment = {
        "JAVA_HOME": str(java.parents[1]),
        "SPARK_HOME": str(_spark_home(scratch)),
        "SPARK_LOCAL_IP": settings["spark.driver.bindAddress"],
        "SPARK_LOCAL_HOSTNAME": settings["spark.driver.host"],
    }
    log = scratch / "spark.log"
    try:
        with log.open("wb") as output, _environment(environment):
            options = _WithoutFork(stdout=output, stderr=output, start_new_session=True)
            gateway = launch_gateway(conf, options)  # type: ignore[no-untyped-call]
    except (PySparkRuntimeError, OSError) as error:
        said = log.read_text(errors="replace").strip()[-LOG_TAIL_CHARS:] or error
        raise ProgramError(f"Spark did not start on {java}: {said}") from error
    atexit.register(_end_java, gateway.proc)
    return gateway


def _spark_home(scratch: Path) -> Path:
    """Our PySpark's own Spark, less its zipped copy of PySpark.

    Workers would import that copy, and each spend seconds compiling it.
    """
    home = scratch / "home"
    home.mkdir()
    for name in ("bin", "jars"):
        (home / name).symlink_to(Path(pyspark.__file__).parent / name)
    return home


def _end_java(process: "subprocess.Popen[bytes]") -> None:
    # A thread of Py4J's goes on freeing Java objects, and would log that Java has gone.
    logging.getLogger("py4j").setLevel(logging.CRITICAL)
    logging.getLogger().addFilter(lambda record: "py4j" not in Path(record.pathname).parts)
    assert process.stdin is not None
    process.stdin.close()  # Spark's sign to exit.
    try:
        process.wait(JAVA_EXIT_WAIT_S)
    except subprocess.TimeoutExpired:
        process.kill()


@contextlib.contextmanager
def _environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """PySpark takes these from the environment and from nowhere else."""

    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in changes}
    apply(changes)
    try:
        yield
    finally:
        apply(before)
