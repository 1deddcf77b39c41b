"""A broker's process, started again whenever it ends."""

import asyncio
import contextlib
import signal
import subprocess
from pathlib import Path

import msgspec
import psutil

from tests.soak.process import COMMAND, STOP_WAIT_S

ROOT = Path(__file__).parents[2]


class Host:
    def __init__(self, settings, prefix, bug):
        self.name = settings.name
        self.settings = settings
        self.held_down = 0  # While it is above zero, the broker is not started again.
        self.broker = None
        self._command = [*prefix, *COMMAND, msgspec.json.encode(settings).decode(), bug or ""]

    def keep_up(self):
        if not self.held_down and (self.broker is None or self.broker.poll() is not None):
            self.close()
            with Path(f"{self.settings.directory}.log").open("ab") as log:
                self.broker = psutil.Popen(
                    self._command, cwd=ROOT, stdin=subprocess.PIPE, stdout=log, stderr=log
                )

    def processes(self):
        """The broker first, then its replicas."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.broker and self.broker.poll() is None:
                return [self.broker, *self.broker.children()]
        return []

    async def stop(self, number):
        """Returns whether the broker stopped with every byte in the bucket."""
        broker = self.broker
        signal_all(self.processes()[:1], number)
        async with asyncio.timeout(STOP_WAIT_S + 60):
            while broker.poll() is None:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        return broker.returncode == 0

    def close(self):
        if self.broker:
            signal_all(self.processes(), signal.SIGKILL)
            self.broker.communicate()
            self.broker = None


def signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
