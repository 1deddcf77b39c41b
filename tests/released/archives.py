"""Packing and unpacking a recording."""

import contextlib
import fcntl
import os
import shutil
import struct
import tarfile
from pathlib import Path

from xxhash import xxh3_64_intdigest

from tests.released.contents import ROOT

RECORDINGS = Path(__file__).parent / "recordings"
OTHER_BOOT = b"0" * 36
LEFT_OUT = ("logs", "LOG", "LOG.old.*", "__pycache__", "*.tmp")
_HEAD_AT, _NOTE_AT = 16, 56  # Of a spool's first record.


@contextlib.contextmanager
def empty_root():
    """Other runs on this machine wait their turn."""
    lock = os.open(f"{ROOT}.lock", os.O_RDONLY | os.O_CREAT, 0o644)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(ROOT, ignore_errors=True)
        ROOT.mkdir(mode=0o700)
        yield
    finally:
        shutil.rmtree(ROOT, ignore_errors=True)
        os.close(lock)


def pack(path):
    def anonymous(entry):
        if any(map(Path(entry.name).match, LEFT_OUT)):
            return None
        return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)

    _change_boot(_this_boot(), OTHER_BOOT)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:xz") as archive:
        archive.add(ROOT, ".", filter=anonymous)


def extract(path, folder):
    with tarfile.open(path) as archive:
        archive.extraction_filter = getattr(tarfile, "tar_filter", None)  # New in Python 3.11.4.
        archive.extractall(folder)


def unpack(path, *, rebooted=False):
    extract(path, ROOT)
    if not rebooted:
        _change_boot(OTHER_BOOT, _this_boot())


def _this_boot():
    return Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()


def _change_boot(old, new):
    """A spool names the boot that wrote it, which tells whether it may have lost bytes."""
    for path in ROOT.rglob("*.spool"):
        content = bytearray(path.read_bytes())
        end = _NOTE_AT + struct.unpack_from("<I", content, _HEAD_AT + 8)[0]
        assert old in content[_NOTE_AT:end], path
        content[_NOTE_AT:end] = content[_NOTE_AT:end].replace(old, new)
        struct.pack_into("<Q", content, _HEAD_AT, xxh3_64_intdigest(content[_HEAD_AT + 8 : end]))
        path.write_bytes(content)
