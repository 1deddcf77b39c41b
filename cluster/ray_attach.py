"""Making the user's process a Ray driver, so that it can hold actor handles.

Ray lets a process belong to one cluster at a time.
"""

import logging
import os
import threading

from ..actors.head import head_answers
from ..protocol.errors import ConflictError, UnavailableError
from ..runtime.settings import RAY_NAMESPACE
from .folder import HOST

_lock = threading.Lock()
_attached = ""  # The head that we, and not the user, attached this process to.


def require_head(address: str) -> None:
    """Ray's own calls would wait for it without end."""
    if not head_answers(address):
        raise UnavailableError(
            f"Ray's head at {address} does not answer, so no actor can be found or started for "
            "now. Appends and reads go on. See `tidings status`."
        )


def attach(address: str) -> str:
    """Join the Ray cluster whose head is at `address`, leaving any that this module joined."""
    global _attached
    import ray

    with _lock:
        if ray.is_initialized():
            current = ray.get_runtime_context().gcs_address
            if current == address:
                return address
            if current != _attached:
                raise ConflictError(
                    f"this process is attached to the Ray cluster at {current}, and Tidings runs "
                    f"on the one at {address}. Call ray.shutdown() first, or leave out ray.init()."
                )
        require_head(address)
        ray.shutdown()
        if address.startswith(f"{HOST}:"):
            _match_local_settings()
        ray.init(address, namespace=RAY_NAMESPACE, log_to_driver=False, logging_level=logging.ERROR)
        _attached = address
    return address


def detach(address: str) -> None:
    global _attached
    with _lock:
        if address and _attached == address:
            import ray

            ray.shutdown()
            _attached = ""


def _match_local_settings() -> None:
    """Ray reads these from the environment when it is imported, which a script does first."""
    from ray import _raylet
    from ray._private import ray_constants

    # Otherwise Ray swaps 127.0.0.1 for an outer address, found by aiming a socket at a public one.
    ray_constants.ENABLE_RAY_CLUSTER = False
    # Otherwise, under `uv run`, it uploads the current folder.
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    os.environ["RAY_AUTH_MODE"] = "disabled"
    _raylet.Config.initialize("")  # type: ignore[attr-defined]
