"""What the actors share: where they are placed, what they are called and how they end."""

import concurrent.futures
import logging
import os
from typing import Any, NoReturn

import ray

log = logging.getLogger(__name__)


def start_here(actor: type, *arguments: object, **options: object) -> Any:
    """Create an actor on this Ray node and return its handle. Blocks while Ray's head is away.

    It reserves no CPU: the allocator, not Ray, decides how much a node carries.
    """
    node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    remote: Any = ray.remote(actor)
    return remote.options(num_cpus=0, label_selector=node, **options).remote(*arguments)


def broker_actor_name(broker: str) -> str:
    return f"broker/{broker}"


def exit_process(work: concurrent.futures.Future[None]) -> NoReturn:
    """A done-callback for the task that is an actor's life. Ray's own exit waits for its head."""
    error = None if work.cancelled() else work.exception()
    if error:
        log.error("the process cannot go on", exc_info=error)
    logging.shutdown()
    os._exit(1 if error else 0)
