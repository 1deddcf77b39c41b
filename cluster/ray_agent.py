"""What the raylet runs in place of Ray's dashboard agent.

The real agent exits a minute after the head has gone away, taking the raylet and every actor with
it. So with `--keep` it runs as a child, and is started again. Without a dashboard it is left out.
"""

import argparse
import os
import subprocess
import sys
import threading
import time

_PORTS = ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN")
_PAUSE_S = 10.0


def _keep(command: list[str]) -> None:
    while True:
        subprocess.run(command, check=False)
        time.sleep(_PAUSE_S)


def _decline_ports() -> None:
    from ray import _raylet

    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--session-dir")
    parser.add_argument("--node-id")
    options, _ = parser.parse_known_args()
    for port in _PORTS:  # The raylet waits to hear of each. -1 says that it is not in use.
        name = getattr(_raylet, f"{port}_PORT_NAME")
        _raylet.persist_port(options.session_dir, options.node_id, name, -1)  # type: ignore[attr-defined]


def main() -> None:
    if sys.argv[1] == "--keep":
        threading.Thread(target=_keep, args=([sys.executable, "-u", *sys.argv[2:]],)).start()
    else:
        _decline_ports()
    sys.stdin.buffer.read()  # A pipe that closes when the raylet ends. The child sees that too.
    os._exit(0)


if __name__ == "__main__":
    main()
