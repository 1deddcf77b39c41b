"""Records what real Gazette says and writes, for `test_recorded.py`.

GAZETTE=folder python -m tests.interop.record
"""

import base64
import contextlib
import json
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from tests.cluster.helpers import wait_for
from tests.interop.peers import (
    CODECS,
    CONTENT_TYPES,
    SCRIPT,
    run_gazctl,
    run_gazette,
    run_messages,
    specs,
)

RECORDED = Path(__file__).with_name("recorded")
KEY = base64.b64encode(b"This key guards nothing: it only signs a recording.").decode()


class Tap(grpc.GenericRpcHandler):
    """Passes every call on to Gazette, and keeps the bytes that went each way."""

    def __init__(self, channel):
        self.calls = []
        self._channel = channel

    def service(self, details):
        def relay(requests, _context):
            token = dict(details.invocation_metadata)["authorization"]
            call = {"method": details.method, "token": token, "sent": [], "answered": []}
            self.calls.append(call)
            sent = list(requests)
            call["sent"] += (base64.b64encode(each).decode() for each in sent)
            for reply in self._channel.stream_stream(details.method)(iter(sent), timeout=10):
                call["answered"].append(base64.b64encode(reply).decode())
                yield reply

        return grpc.stream_stream_rpc_method_handler(relay)


@contextlib.contextmanager
def tapped(address):
    with grpc.insecure_channel(address) as channel:
        tap = Tap(channel)
        server = grpc.server(ThreadPoolExecutor(8), [tap])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}", tap.calls
        finally:
            server.stop(None)


def record_conversation(gazette):
    with tapped(gazette) as (address, calls):

        def gazctl(*args, **options):
            return run_gazctl(address, "journals", *args, env={"BROKER_AUTH_KEYS": KEY}, **options)

        both, first = ("-l", "prefix=talk/"), ("-l", "name=talk/a")
        gazctl("apply", input=specs("talk", "file:///bucket/", replication=1))
        wait_for(lambda: run_gazctl(gazette, "journals", "list", "-p").count("gazette") == 2)
        (RECORDED / "listed.yaml").write_text(gazctl("list", *both, "-o", "yaml"))
        for text in ("hello\n", "world\n"):
            gazctl("append", *first, input=text)
        gazctl("read", *first)
        gazctl("reset-head", *first)
        gazctl("suspend", "-l", "name=talk/b")
        gazctl("apply", input=specs("talk", "file:///bucket/"), check=False)
    (RECORDED / "calls.json").write_text(json.dumps(calls, indent=1) + "\n")


def record_bucket(gazette, bucket):
    for framing, codec in zip([*CONTENT_TYPES, "json"], CODECS, strict=True):
        top = f"{framing}-{codec.lower()}"
        applied = specs(top, "file:///bucket/", codec, 1, framing)
        run_gazctl(gazette, "journals", "apply", input=applied)
        run_messages("publish", gazette, f"{top}/a", SCRIPT)
        run_gazctl(gazette, "journals", "suspend", "--force", "-l", f"name={top}/a")
        wait_for(lambda top=top: len(list((bucket / top).glob("a/*/0*"))) == 2)
        shutil.copytree(bucket / top, RECORDED / "bucket" / top)


def main():
    shutil.rmtree(RECORDED, ignore_errors=True)
    RECORDED.mkdir()
    with tempfile.TemporaryDirectory() as folder:
        (bucket := Path(folder, "bucket")).mkdir()
        with run_gazette(Path(folder)) as gazette:
            record_conversation(gazette)
            record_bucket(gazette, bucket)


if __name__ == "__main__":
    main()
