"""Reaching a cluster's etcd from a script on one of its hosts."""

import os

from ..allocator.etcd import CALL_TIMEOUT_S, Etcd
from ..protocol.errors import NotAllowedError
from ..protocol.routes import ClusterInfo
from ..runtime.tls import Tls


def open_etcd(info: ClusterInfo, timeout_s: float = CALL_TIMEOUT_S) -> Etcd:
    if not info.etcd:
        raise NotAllowedError(f"{info.address} has only journals: give a Tidings cluster's address")
    if not all(os.access(path, os.R_OK) for path in info.etcd_tls if path):
        raise NotAllowedError(
            "consumers and processes are for the cluster's operator: run this on one of its "
            "hosts, as the user who started it"
        )
    return Etcd(info.etcd, Tls(*info.etcd_tls) if info.etcd_tls else None, timeout_s=timeout_s)
