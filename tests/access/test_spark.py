"""The ports and command line of a Spark session that Tidings starts."""

import contextlib
import socket
import struct
import subprocess
import sys

import psutil

from tests.cluster.helpers import living

# In a process of its own, since only a process's first session starts Java.
SCRIPT = """
import os, sys
from tidings.pipeline.session import start_spark
name = "spark.hadoop.fs.s3a.secret.key"
spark = start_spark("127.0.0.1:9", {name: os.environ["KEY"]})
print(ascii(spark.sparkContext._jvm.System.getProperty(name)), flush=True)
print(spark.sparkContext._gateway.gateway_parameters.port, flush=True)
sys.stdin.read()
"""
KEY = "hush=\\ :#é\n\U0001f511"
SPARK_CALL = struct.pack("!qbqi", 25, 3, 1, 4) + b"call"
PY4J_CALL = b"r\nu\njava.lang.System\nrj\ne\n"


def answer(port, call):
    said = b""
    with socket.create_connection(("127.0.0.1", port), 60) as caller:
        caller.sendall(call)
        with contextlib.suppress(ConnectionError):
            while not (said.startswith(b"!") or b"Message" in said) and (more := caller.recv(4096)):
                said += more
    return said


def test_each_port_demands_a_secret_and_no_setting_is_on_a_command_line(monkeypatch):
    monkeypatch.setenv("KEY", KEY)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with psutil.Popen([sys.executable, "-c", SCRIPT], **pipes) as script:
        assert script.stdout.readline() == f"{KEY!a}\n"
        family = living(script.children(recursive=True))
        assert "hush" not in str([process.cmdline() for process in family])
        listening = (each for process in family for each in process.net_connections())
        ports = [each.laddr.port for each in listening if each.status == psutil.CONN_LISTEN]
        ports.remove(py4j := int(script.stdout.readline()))
        assert not answer(py4j, PY4J_CALL).startswith(b"!y")
        said = [answer(port, SPARK_CALL) for port in ports]
    # Those of the driver, of its blocks, and of Python's workers.
    assert len(said) == 3
    assert sum(b"Expected SaslMessage" in each for each in said) == 2, said
    assert sum(each.endswith(b"\3err") for each in said) == 1, said
