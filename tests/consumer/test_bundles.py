"""Packing a consumer's code, checking it, and keeping it in the store."""

import subprocess
import sys
from typing import Any, Generic, TypeVar

import pytest

import tidings
from tidings.cluster.apps_trial import try_bundle
from tidings.consumer import bundles
from tidings.consumer.packing import pack
from tidings.consumer.shape import ERROR_CHARS_MAX, describe_error, shape_of
from tidings.protocol.errors import DamagedError, InvalidError

T = TypeVar("T")

COUNT = """
import tidings

class Count(tidings.Consumer[int]):
    def consume(self, txn, numbers):
        import lazy

    @tidings.query
    def total(self, state):
        return 0
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_a_bundle_holds_the_local_imports_and_nothing_else(tmp_path):
    write(
        tmp_path,
        {
            "word-count.py": "import json, helper\nfrom tools.text import split\n" + COUNT,
            "helper.py": "",
            "lazy.py": "",
            "tools/__init__.py": "",
            "tools/text.py": "from . import rules\nsplit = 1",
            "tools/rules.py": "from .text import *",
            "tools/unused.py": "not python",
            "secrets.env": "",
        },
    )
    bundle = pack(f"{tmp_path}/word-count.py:Count")
    assert set(bundle.files) == {
        *("consumer_script.py", "helper.py", "lazy.py"),
        *("tools/__init__.py", "tools/text.py", "tools/rules.py"),
    }
    assert try_bundle(bundle) == ("total",)


def test_a_file_in_a_package_keeps_its_relative_imports(tmp_path):
    files = {"shop/__init__.py": "", "shop/app.py": "from . import models\n" + COUNT}
    write(tmp_path, {**files, "shop/models.py": ""})
    bundle = pack(f"{tmp_path}/shop/app.py:Count")
    assert (bundle.module, try_bundle(bundle)) == ("shop.app", ("total",))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_loads(tmp_path, encoding):
    (tmp_path / "app.py").write_bytes(COUNT.rstrip().replace("\n", "\r\n").encode(encoding))
    assert try_bundle(pack(f"{tmp_path}/app.py:Count")) == ("total",)


@pytest.mark.parametrize(
    ("source", "reference", "message"),
    [
        (COUNT, "app.py", "give FILE:Class"),
        (COUNT, "missing.py:Count", "cannot read .*missing.py"),
        (COUNT, "app.py:Cuont", "defines no 'Cuont': choose from Count"),
        ("class Count: pass", "app.py:Count", "give a subclass of tidings.Consumer"),
        ("def f(:", "app.py:Count", r"not valid Python.*line 1"),
        ("\0\1", "app.py:Count", "not valid Python"),
        ("import absent", "app.py:Count", r'(?s)File "app.py", line 1.*No module named .absent'),
        ("import os; os._exit(3)", "app.py:Count", "ended the process with status 3"),
        (COUNT + "tidings.connect()", "app.py:Count", "use the cluster only under"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, source, reference, message):
    (tmp_path / "app.py").write_text(source)
    with pytest.raises(InvalidError, match=message):
        try_bundle(pack(f"{tmp_path}/{reference}"))


@pytest.mark.parametrize(
    ("ending", "output"),
    [
        ("if __name__ == '__main__':\n    print(list(pack(Count).files))", "['app.py']"),
        ("def main():\n    pack(Count)\nmain()", "would run its line 14 again"),
    ],
)
def test_a_script_is_packed_only_if_it_is_safe_to_import(tmp_path, ending, output):
    script = tmp_path / "app.py"
    script.write_text(f"{COUNT}from tidings.consumer.packing import pack\n{ending}")
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert output in (ran.stdout or ran.stderr).splitlines()[-1]


def test_a_bundle_that_was_changed_in_the_store_is_not_run(tmp_path):
    write(tmp_path, {"app.py": COUNT})
    store, bundle = (tmp_path / "store").as_uri() + "/", pack(f"{tmp_path}/app.py:Count")
    digest = bundles.upload(store, bundle)
    assert bundles.download(store, digest) == bundle
    stored = tmp_path / "store" / bundles.bundle_key(digest)
    stored.write_bytes(stored.read_bytes().replace(b"Count", b"Other"))
    with pytest.raises(DamagedError, match="does not match its hash"):
        bundles.download(store, digest)


def consume(self, txn, messages):
    pass


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({}, "has no consume method"),
        ({"consume": lambda self, txn, messages: (yield)}, "with no yield"),
        ({"consume": consume, "on_tick": lambda self: None}, r"def on_tick\(self, txn\)"),
        ({"consume": lambda self, message: None}, r"def consume\(self, txn, messages\)"),
        ({"consume": consume, "size": tidings.query(lambda self: 0)}, r"size\(self, state"),
        ({"consume": consume, "_size": tidings.query(lambda self, state: 0)}, "rename it"),
        ({"consume": consume, "state_type": list[int] | set[int]}, "state_type cannot be stored"),
    ],
)
def test_a_bad_class_is_refused_with_the_remedy(members, message):
    with pytest.raises(InvalidError, match=message):
        shape_of(type("Bad", (tidings.Consumer,), members))


def test_the_message_type_is_found_through_base_classes():
    class Base(tidings.Consumer[T], Generic[T]):
        consume = consume

    class Numbers(Base[int]):
        pass

    class More(Numbers):
        pass

    assert (shape_of(More).message_type, shape_of(Base).message_type) == (int, Any)
    with pytest.raises(InvalidError, match="defined inside a function"):
        pack(More)


def test_a_huge_error_is_cut_and_can_be_stored():
    described = describe_error(ValueError("é\ud800" * 100_000 + "the end"))
    assert len(described) < ERROR_CHARS_MAX + 10
    assert described.encode().startswith(b"ValueError")
    assert described.endswith("the end")
