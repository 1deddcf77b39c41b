"""A real file system whose power can be cut. It needs root, in a mount namespace of its own."""

import contextlib
import fcntl
import os
import struct
import subprocess
import uuid

from tests.cluster.helpers import wait_for

DISK_BYTES = 16 << 30  # The image is sparse.
BOOT_ID = "/proc/sys/kernel/random/boot_id"
EXT4_IOC_SHUTDOWN, NO_LOG_FLUSH = 0x8004587D, 2


def _run(*command):
    subprocess.run(command, check=True)


class Disk:
    def __init__(self, folder):
        self.path, self._image, self._boot = folder / "disk", folder / "image", folder / "boot_id"
        self.path.mkdir()
        with self._image.open("wb") as image:
            image.truncate(DISK_BYTES)
        _run("mkfs.ext4", "-q", self._image)
        self._boot.touch()
        _run("mount", "--bind", self._boot, BOOT_ID)
        self._start()

    def _start(self):
        self._boot.write_text(f"{uuid.uuid4()}\n")
        _run("mount", "-o", "loop", self._image, self.path)

    def cluster_folder(self):
        """Its logs lie elsewhere: they must outlast a cut, and Ray keeps the soak's own open."""
        folder, logs = self.path / "cluster", self.path.with_name("logs")
        folder.mkdir()
        logs.mkdir()
        (folder / "logs").symlink_to(logs)
        return folder

    @contextlib.contextmanager
    def power_cut(self):
        """Drops all that was not synced, and starts a new boot. End every process in the block."""
        witness = self.path / "unsynced"
        witness.write_text("This must not survive.")
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.ioctl(descriptor, EXT4_IOC_SHUTDOWN, struct.pack("I", NO_LOG_FLUSH))
        finally:
            os.close(descriptor)
        yield
        unmount = ["umount", self.path]
        # A killed process holds its files until its last thread has gone.
        wait_for(lambda: not subprocess.run(unmount, capture_output=True).returncode, 30)
        self._start()
        assert not (witness.exists() and witness.read_text()), "the cut dropped nothing"

    def close(self):
        _run("umount", "--lazy", self.path)
        _run("umount", BOOT_ID)
