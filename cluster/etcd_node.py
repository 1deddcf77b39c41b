"""A local cluster's one etcd server, a child of the supervisor."""

import asyncio
import os
from pathlib import Path
from typing import Final

import psutil

from ..allocator.etcd import Etcd
from ..protocol.errors import UnavailableError
from ..runtime.logs import LOG_BYTES_MAX, last_words, log_path
from . import processes
from .folder import HOST, Folder, Layout

START_WAIT_S: Final = 60.0
PROBE_WAIT_S: Final = 0.25


class EtcdNode:
    def __init__(self, program: Path, folder: Folder, layout: Layout) -> None:
        self.process: psutil.Process | None = None
        self._endpoint = layout.etcd
        self._log = log_path(folder.logs, "etcd")
        self._tls = tls = folder.etcd_tls(layout)
        scheme = "https" if tls else "http"
        clients, peers = f"{scheme}://{layout.etcd}", f"{scheme}://{HOST}:{layout.etcd_peer_port}"
        flags: dict[str, object] = {
            "name": "local",
            "data-dir": folder.etcd,
            "listen-client-urls": clients,
            "advertise-client-urls": clients,
            "listen-peer-urls": peers,
            "initial-advertise-peer-urls": peers,
            "initial-cluster": f"local={peers}",
            "heartbeat-interval": 50,
            "election-timeout": 500,  # Lets a lease be as short as a second.
            "auto-compaction-mode": "periodic",
            "auto-compaction-retention": "10m",
            "max-txn-ops": 1024,  # With the next, how many specs one apply changes atomically.
            "max-request-bytes": 8 << 20,
            "logger": "zap",
            "log-level": "warn",
        }
        if tls:
            for side in ("", "peer-"):
                flags[f"{side}cert-file"], flags[f"{side}key-file"] = tls.cert_file, tls.key_file
                flags[f"{side}trusted-ca-file"], flags[f"{side}client-cert-auth"] = (
                    tls.ca_file,
                    "true",
                )
        self._command = [str(program), *(f"--{flag}={value}" for flag, value in flags.items())]

    async def start(self) -> None:
        """Return once the server answers."""
        await processes.kill(self.process)
        if self._log.exists() and self._log.stat().st_size > LOG_BYTES_MAX:
            self._log.replace(f"{self._log}.1")
        # etcd takes settings from its environment too, and the user's are for another one.
        environment = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith("ETCD_") or key == "ETCD_UNSUPPORTED_ARCH"
        }
        self.process = processes.spawn(self._command, self._log, environment)
        deadline = asyncio.get_running_loop().time() + START_WAIT_S
        while not await self.answers():
            if not processes.is_alive(self.process) or asyncio.get_running_loop().time() > deadline:
                raise UnavailableError(f"etcd did not start. {last_words(self._log)}")
            await asyncio.sleep(processes.POLL_S)

    async def answers(self) -> bool:
        probe = Etcd([self._endpoint], self._tls, timeout_s=PROBE_WAIT_S)
        try:
            await probe.revision()
        except UnavailableError:
            return False
        finally:
            await probe.close()
        return True
