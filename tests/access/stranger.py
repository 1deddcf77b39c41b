"""Calls the ports of a test's cluster with no credentials, and says how each turns it away.

As a program it takes the ports and paths as JSON. Run by root, it then becomes another user.
"""

import contextlib
import http.client
import importlib
import json
import os
import pkgutil
import socket
import ssl
import sys

import grpc
from ray.core import generated

from tidings.protocol.frames import LINK_VERSION, Hello, encode_frame
from tidings.runtime.link import PREFIX

NOBODY = 65534
WAIT_S = 60
OWNERS = "serves only the user who started it"


def rays_methods():
    """Those of its object manager and its workers have no Python stubs."""
    methods = [
        "/ray.rpc.ObjectManagerService/Push",
        "/ray.rpc.ObjectManagerService/Pull",
        "/ray.rpc.CoreWorkerService/PushTask",
        "/ray.rpc.syncer.RaySyncer/StartSync",
    ]
    for module in pkgutil.iter_modules(generated.__path__):
        if module.name.endswith("_pb2"):
            described = importlib.import_module(f"{generated.__name__}.{module.name}").DESCRIPTOR
            for service in described.services_by_name.values():
                methods += [f"/{service.full_name}/{each.name}" for each in service.methods]
    return methods


METHODS = [
    *rays_methods(),
    *(f"/protocol.Journal/{name}" for name in ("List", "Apply", "Read", "Append", "ListFragments")),
    *(f"/tidings.Cluster/{name}" for name in ("Describe", "Vitals", "Logs")),
    "/etcdserverpb.KV/Range",
]


def try_grpc(port):
    """The outcomes of the methods that it has, or none if it does not speak gRPC."""
    outcomes = set()
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(f"127.0.0.1:{port}", options) as channel:
        for method in METHODS:
            try:
                next(channel.unary_stream(method)(b"", timeout=WAIT_S), None)
                outcomes.add(f"{method} answers")
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.UNAVAILABLE:
                    return set()
                if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                    outcomes.add("token")
                elif error.code() != grpc.StatusCode.UNIMPLEMENTED:
                    outcomes.add("owner" if OWNERS in error.details() else f"{method} is reached")
    return outcomes


def try_http(port, journal):
    outcomes = set()
    paths = [journal, "debug/metrics", "debug/ready", "_tidings/console/api/overview"]
    for method, path in [("PUT", journal), *(("GET", path) for path in paths)]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, WAIT_S)) as caller:
            try:
                caller.request(method, f"/{path}", b"")
                reply = caller.getresponse()
                text = reply.read().decode(errors="replace")
            except (ConnectionError, http.client.HTTPException):
                return set()
        if reply.status == 401:
            outcomes.add("token")
        else:
            outcomes.add("owner" if OWNERS in text else f"{path} gives {reply.status}")
    return outcomes


def try_tls(port):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with socket.create_connection(("127.0.0.1", port), WAIT_S) as plain:
        try:
            with context.wrap_socket(plain) as secure:
                secure.recv(1)  # In TLS 1.3, a refusal comes after the handshake.
        except OSError as error:
            return {"certificate"} if "ALERT" in str(error) and "CERT" in str(error) else set()
    return {"TLS with no certificate"}


def try_link(port):
    head = encode_frame(Hello(LINK_VERSION, "any", ""))
    with socket.create_connection(("127.0.0.1", port), WAIT_S) as caller:
        caller.sendall(PREFIX.pack(len(head), 0, 1) + head + b"\n")
        with contextlib.suppress(ConnectionError):
            if reply := caller.recv(4096):
                return {"owner" if OWNERS.encode() in reply else "the link is reached"}
    return {"silence"}


def try_port(port, journal="any/journal"):
    return sorted(try_grpc(port) or try_tls(port) or try_http(port, journal) or try_link(port))


def can_open(path):
    with contextlib.suppress(PermissionError):
        os.close(os.open(path, os.O_RDONLY))
        return True
    return False


if __name__ == "__main__":
    told = json.loads(sys.argv[1])
    "any".encode("idna")  # Python's own files may be closed to another user.
    if os.geteuid() == 0:
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    found = {port: try_port(port, told["journal"]) for port in told["ports"]}
    print(json.dumps({"ports": found, "opened": list(filter(can_open, told["paths"]))}))
