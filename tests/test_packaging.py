"""Each way of installing gives the whole package, and a command that runs outside the checkout.

Nothing is downloaded: each environment borrows the dependencies of the one that runs the tests.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from collections import Counter
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.cli.test_demo import RUN_WAIT_S, Demo, assert_exact

ROOT = Path(__file__).parent.parent


def run(*command, cwd, env=None):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_of(package):
    return {
        Path(folder, name).relative_to(package): Path(folder, name).read_bytes()
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
        if "__pycache__" not in folder
    }


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """The working tree as a repository of its own, so that what is not committed counts too."""
    copy = tmp_path_factory.mktemp("checkout") / "tidings"
    ignored = [line.strip("/") for line in (ROOT / ".gitignore").read_text().split()]
    shutil.copytree(ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".git", *ignored))
    plain = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Snapshot"]):
        run("git", *command, cwd=copy, env=plain)
    return copy


@pytest.fixture(scope="module")
def install(checkout, tmp_path_factory):
    run(sys.executable, "-m", "build", "--no-isolation", "--wheel", "--sdist", cwd=checkout)
    [wheel], [sdist] = checkout.glob("dist/*.whl"), checkout.glob("dist/*.tar.gz")
    sources = {"wheel": wheel, "sdist": sdist, "git": f"git+{checkout.as_uri()}"}

    def into_new_environment(kind):
        home = tmp_path_factory.mktemp(kind)
        venv.create(home, symlinks=True)
        [packages] = home.glob("lib/*/site-packages")
        # A folder named in a .pth file has its own .pth files ignored, the checkout's among them.
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
        pip = [home / "bin/python", "-m", "pip", "install", "--ignore-installed", *offline]
        run(*pip, sources[kind], cwd=home)
        return home, packages

    return into_new_environment


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_installation_is_whole_and_runs(kind, install, checkout):
    home, packages = install(kind)

    assert files_of(packages / "tidings") == files_of(checkout / "tidings")
    assert [path.name for path in packages.iterdir() if not path.suffix] == ["tidings"]
    where = run(home / "bin/python", "-c", "import tidings; print(tidings.__file__)", cwd=home)
    assert Path(where.strip()).is_relative_to(packages)
    assert "demo" in run(home / "bin/tidings", "--help", cwd=home)


@pytest.mark.timeout(RUN_WAIT_S + 60)
def test_the_demo_runs_from_a_wheel(install, tmp_path):
    home, _ = install("wheel")
    (tmp_path / "text").write_text("to be or not to be")
    with Demo(tmp_path, "text", command=[home / "bin/tidings"]) as demo:
        assert_exact(demo.finish(), Counter({"to": 2, "be": 2, "or": 1, "not": 1}))


def test_every_source_folder_is_in_the_package():
    folders = {path.parent.name for path in ROOT.glob("*/__init__.py")}
    linked = {path.name for path in (ROOT / "tidings").iterdir() if path.is_symlink()}
    assert folders - {"tidings", "tests", "bench", "examples"} == linked


def test_constraints_pin_every_requirement_and_name_no_index():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [re.fullmatch(r"([\w.-]+)==([\w.]+)( ; .*)?", line) for line in lines]
    assert all(pins)
    versions = {canonicalize_name(pin[1]): pin[2] for pin in pins}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for needed in map(
        Requirement, project["dependencies"] + project["optional-dependencies"]["dev"]
    ):
        version = versions.get(canonicalize_name(needed.name))
        assert version, f"{needed} is not pinned: run `make constraints`"
        assert version in needed.specifier, f"{needed} is pinned to {version}"


def test_make_hands_the_demo_its_arguments_untouched(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name in ("pyproject.toml", "constraints.txt", ".venv/created", ".venv/installed"):
        (tmp_path / name).touch()
    (tmp_path / ".venv/bin/tidings").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / ".venv/bin/tidings").chmod(0o755)
    path, store = '-it\'s $(a) "b" `c`', "s3://bucket/?region=a&profile=b"

    def demo(*settings):
        plain = {"PATH": os.environ["PATH"]}  # Without the settings of a make that runs the tests.
        return run("make", "demo", *settings, cwd=tmp_path, env=plain).splitlines()

    assert demo() == ["demo"]
    given = demo(f"INPUT={path}", f"STORE={store}", "ARGS=--chaos")
    assert given == ["demo", "--store", store, "--chaos", "--", path]
