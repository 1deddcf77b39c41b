"""Consumers on a default local cluster, through faults of the whole machine and of clocks."""

import contextlib
import logging
import shutil
import time
from unittest import mock

import psutil
import ray

import tidings
from examples import ngrams
from tests.cluster.helpers import family, kill, living
from tests.soak import apps
from tests.soak.consumers import FAULTS, HEAL_S_MAX, LEASE_S, ConsumerSoak
from tidings.client.publisher import Publisher
from tidings.runtime.loop import shared_loop

log = logging.getLogger(__name__)

INIT_WAIT_S = 90  # As systemd waits between SIGTERM and SIGKILL.
ANYWHERE = [("lose", "etcd"), ("skew", "clock")]
ON_OWN_DISK = [("cut", "power"), ("reboot", "machine"), ("cut", "power and lose etcd")]
MIXED = [*(ANYWHERE + ON_OWN_DISK) * 2, *FAULTS]


class MachineSoak(ConsumerSoak):
    """No command repairs anything: the cluster is only started again."""

    def __init__(self, folder, kind, seed, disk=None, partitions=2):
        self.folder, self.disk = folder, disk
        cluster = tidings.local(folder, lease_s=LEASE_S)
        try:
            super().__init__(cluster, kind, "", seed, partitions, skewed=True)
        except BaseException:
            cluster.close()
            raise

    def close(self):
        self.cluster.close()

    def inflict(self, action, role):
        if action in ("kill", "pause"):
            return super().inflict(action, role)
        log.info("%s %s", action, role)
        return self.skew() if action == "skew" else self.restart(action, "etcd" in role)

    def skew(self):
        """A publisher with a wrong clock comes between an append and its repeat."""
        name, skew_s = f"{self.name}/lines", self.pick.choice(apps.SKEWS_S)
        documents = ngrams.make_documents(10, seed=len(self.documents))
        with self.producing:
            begin = self.client.head(name)
            self.publish(self.lines, documents)
            sent = b"".join(chunk.content for chunk in self.client.read(name, begin))
            with mock.patch("time.time_ns", apps.skewed_clock(skew_s)):
                Publisher(self.client.core).publish_blocking(shared_loop(), self.lines, documents)
            self.written = self.written | {name: self.client.append(name, sent).end}
            self.documents += documents * 2

    def restart(self, action, lose_etcd):
        for timer in self.paused:
            timer.join()
        ray.shutdown()  # Or Ray would end this process with its own.
        processes = family(self.folder)
        if action == "reboot":
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.terminate()
            deadline = time.monotonic() + INIT_WAIT_S
            while living(processes[:1]) and time.monotonic() < deadline:
                time.sleep(0.1)
        processes += self.freeze()
        with contextlib.nullcontext() if action == "lose" else self.disk.power_cut():
            kill(*processes)
        if lose_etcd:
            shutil.rmtree(self.folder / "etcd")
        before, self.cluster = self.cluster, tidings.local(self.folder)
        before.close()
        names = [app.name for app in (self.split, self.tally, self.summer)]
        self.split, self.tally, self.summer = map(self.cluster.app, names)
        for app in (self.split, self.tally, self.summer):
            app.progress(timeout_s=HEAL_S_MAX)

    def freeze(self):
        """Stop every process where it is, also any that another starts meanwhile."""
        frozen = []
        with contextlib.suppress(psutil.NoSuchProcess, AttributeError):  # It has stopped cleanly.
            while running := [each for each in family(self.folder) if each not in frozen]:
                frozen += running
                for process in running:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.suspend()
        return frozen
