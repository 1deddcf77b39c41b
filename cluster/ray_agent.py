"""What the raylet runs in place of Ray's dashboard agent.

A local cluster has no dashboard. The real agent would take seconds to start, log an error each
second, and exit a minute after the head went away, taking the raylet and every actor with it.
"""

import argparse
import sys

from ray import _raylet

_PORTS = ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN")


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--session-dir")
    parser.add_argument("--node-id")
    options, _ = parser.parse_known_args()
    for port in _PORTS:  # The raylet waits to hear of each. -1 says that it is not in use.
        name = getattr(_raylet, f"{port}_PORT_NAME")
        _raylet.persist_port(options.session_dir, options.node_id, name, -1)  # type: ignore[attr-defined]
    sys.stdin.buffer.read()  # A pipe that closes when the raylet ends.


if __name__ == "__main__":
    main()
