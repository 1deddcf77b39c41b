"""`make interop GAZETTE=folder`: Gazette's own `gazctl` and `gazette`, beside ours."""

import os
import socket
import subprocess
import uuid
from pathlib import Path

import pytest

from tests.cluster.helpers import wait_for
from tests.conftest import run_tidings
from tests.etcd_server import EtcdServer, free_addresses
from tidings.client.blocking import Client
from tidings.protocol.spec_fields import make_spec

CODECS = ["NONE", "GZIP", "ZSTANDARD", "SNAPPY"]


def binary(name):
    path = Path(os.environ.get("GAZETTE", ""), name).absolute()
    assert path.is_file(), f"there is no {path}: give the binaries' folder as GAZETTE"
    return path


def run_gazctl(address, *args, input="", env=None):
    done = subprocess.run(
        [binary("gazctl"), *map(str, args)],
        input=input,
        env={**os.environ, "BROKER_ADDRESS": f"http://{address.split(',')[0]}", **(env or {})},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def listens(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def specs(top, store, codec="GZIP", replication=2):
    return f"""
name: {top}/
replication: {replication}
labels: [{{name: content-type, value: text/csv}}]
fragment:
  length: 1024
  compression_codec: {codec}
  stores: ["{store}"]
  refresh_interval: 1s
  path_postfix_template: 'date={{{{ .Spool.FirstAppendTime.Format "2006-01-02" }}}}'
children: [{{name: {top}/a}}, {{name: {top}/b}}]
"""


@pytest.fixture
def top():
    return f"interop-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def gazctl(brokers):
    return lambda *args, **options: run_gazctl(brokers.address, "journals", *args, **options)


@pytest.fixture
def gazette(tmp_path):
    """The address of one real Gazette broker, whose file root is `tmp_path`."""
    (address,) = free_addresses(1)
    host, port = address.split(":")
    with EtcdServer(tmp_path) as etcd, (tmp_path / "gazette.log").open("wb") as log:
        settings = {"host": host, "port": port, "file-root": tmp_path}
        flags = [f"--broker.{name}={value}" for name, value in settings.items()]
        command = [binary("gazette"), "serve", *flags, f"--etcd.address=http://{etcd.endpoint}"]
        with subprocess.Popen(command, stdout=log, stderr=log) as broker:
            try:
                wait_for(lambda: listens(host, int(port)) or broker.poll() is not None)
                assert broker.poll() is None, (tmp_path / "gazette.log").read_text()
                yield address
            finally:
                broker.kill()


def test_gazctl_manages_appends_to_and_reads_our_journals(gazctl, brokers, s3_store, top):
    both, first = ("-l", f"prefix={top}/"), ("-l", f"name={top}/a")
    gazctl("apply", input=specs(top, s3_store, "ZSTANDARD"))
    gazctl("edit", *first, env={"GAZ_EDITOR": "sed -i s/ZSTANDARD/GZIP/"})
    listed = [
        line.split()[-1]
        for line in gazctl("list", *both, "-o", "yaml").splitlines()
        if "codec" in line
    ]
    assert listed == ["GZIP", "ZSTANDARD"]

    gazctl("append", *first, "--framing=lines", "--mapping=modulo", input="key\nstored\n")
    with Client(brokers.address) as client:
        client.flush(f"{top}/a")
        gazctl("append", *first, input="tail\n")
        assert gazctl("read", *both) == "stored\ntail\n"
        assert gazctl("read", *both, "--broker.cache.size=10") == "stored\ntail\n"
        assert len(gazctl("fragments", *first, "-o", "json").splitlines()) == 2
        gazctl("store-health", s3_store, f"--check-delete-prefix={top}/a/")
        gazctl("reset-head", *both)
        assert client.head(f"{top}/a") == 12


def test_we_read_committed_what_gazctl_gave_uuids(gazctl, brokers, top):
    gazctl("apply", input=specs(top, brokers.store))
    stamped = run_gazctl(brokers.address, "attach-uuids", input="1,one\n2,two\n")
    for _ in range(2):
        gazctl("append", "-l", f"name={top}/a", input=stamped)
    read = ("journals", "read", "-l", f"name={top}/a", "--committed", "--address", brokers.address)
    assert run_tidings(*read).stdout == stamped


@pytest.mark.parametrize("codec", CODECS)
def test_each_reads_a_bucket_that_the_other_wrote(gazette, brokers, tmp_path, top, codec):
    ours, theirs = f"{top}/a", f"{top}/b"
    (tmp_path / "bucket").mkdir()
    store, content = (tmp_path / "bucket").as_uri() + "/", "a line of text\n" * 100
    with Client(brokers.address) as client:
        client.apply(make_spec(ours, stores=store, compression_codec=codec))
        client.append(ours, content.encode())
        client.flush(ours)

        run_gazctl(gazette, "journals", "apply", input=specs(top, "file:///bucket/", codec, 1))
        wait_for(lambda: run_gazctl(gazette, "journals", "read", "-l", f"name={ours}") == content)
        for text in (content, "this rolls the first\n"):
            run_gazctl(gazette, "journals", "append", "-l", f"name={theirs}", input=text)
        wait_for(lambda: list((tmp_path / "bucket" / theirs).glob("date=*/0*")))

        client.apply(make_spec(theirs, stores=store))
        assert client.reset_head(theirs) == len(content)
        client.append(theirs, b"ours\n")
        assert (
            b"".join(chunk.content for chunk in client.read(theirs)).decode() == content + "ours\n"
        )
