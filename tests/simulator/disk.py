"""A spool folder in memory. It tears writes, fills up, rots, and forgets what was not synced."""

import errno

from tests.simulator.loop import CURRENT


class File:
    def __init__(self, disk):
        self.content = bytearray()
        self.synced = 0
        self.unreadable = False
        self._disk = disk

    def append(self, parts):
        process, data = CURRENT.get(), b"".join(parts)
        if not process.alive:
            return
        dying = process.dies_now()
        if dying or self._disk.full:
            data = data[: self._disk.random.randrange(len(data))]
        self.content += data
        if dying:
            process.kill()
        elif self._disk.full:
            raise OSError(errno.ENOSPC, "No space left on device")

    def read(self, position, size):
        if self.unreadable:
            raise OSError(errno.EIO, "Input/output error")
        return bytes(self.content[position : position + size])

    def size(self):
        return len(self.content)

    def close(self):
        pass


class Disk:
    def __init__(self, random):
        self.random = random
        self.boot = "0"
        self.full = False
        self.files = {}
        self._durable = {}  # The folder as it was when last synced.

    def names(self):
        return sorted(self.files)

    def open(self, name, create=False):
        if not create:
            return self._find(name)
        if name in self.files:
            raise FileExistsError(errno.EEXIST, "File exists")
        file = File(self)
        if CURRENT.get().alive:
            self.files[name] = file
        return file

    def sync(self, name, folder):
        file = self._find(name)
        file.synced = len(file.content)
        if folder:
            self._durable = dict(self.files)

    def remove(self, name):
        if CURRENT.get().alive:
            self.files.pop(name, None)

    def _find(self, name):
        if name not in self.files:
            raise FileNotFoundError(errno.ENOENT, "No such file")
        return self.files[name]

    def lose_power(self):
        """Each unsynced creation, removal and write may or may not have reached the disk."""
        random, kept = self.random, {}
        for name, file in {**self._durable, **self.files}.items():
            if (name in self._durable and name in self.files) or random.random() < 0.5:
                del file.content[random.randint(file.synced, len(file.content)) :]
                if random.random() < 0.3:
                    hole = random.randint(file.synced, len(file.content))
                    file.content[hole : hole + 64] = bytes(len(file.content[hole : hole + 64]))
                file.synced = len(file.content)
                kept[name] = file
        self.files, self._durable, self.boot = kept, dict(kept), str(int(self.boot) + 1)

    def wipe(self):
        self.files, self._durable = {}, {}

    def rot(self):
        if contents := [file.content for file in self.files.values() if file.content]:
            content = self.random.choice(contents)
            content[self.random.randrange(len(content))] ^= 1 << self.random.randrange(8)
