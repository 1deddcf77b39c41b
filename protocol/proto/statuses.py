"""Which of Gazette's statuses reports which of our errors, in both directions."""

from typing import Final

from .. import errors
from . import journal_pb2 as pb

_KINDS: Final = (
    (errors.NotFoundError, pb.JOURNAL_NOT_FOUND),
    (errors.InsufficientBrokersError, pb.INSUFFICIENT_JOURNAL_BROKERS),
    (errors.ConflictError, pb.ETCD_TRANSACTION_FAILED),
    (errors.NotAllowedError, pb.NOT_ALLOWED),
    (errors.OffsetMismatchError, pb.WRONG_APPEND_OFFSET),
    (errors.HeadLostError, pb.INDEX_HAS_GREATER_OFFSET),
    (errors.RegisterMismatchError, pb.REGISTER_MISMATCH),
    (errors.StoreBehindError, pb.FRAGMENT_STORE_UNHEALTHY),
)
# Gazette sends a status alone.
_MEANINGS: Final = {
    pb.JOURNAL_NOT_FOUND: "does not exist: create it with `tidings journals apply`",
    pb.INSUFFICIENT_JOURNAL_BROKERS: "has too few replicas: add brokers, or lower its replication",
    pb.NOT_ALLOWED: "has flags that forbid this: apply its spec without them",
    pb.WRONG_APPEND_OFFSET: "does not end at the offset required",
    pb.INDEX_HAS_GREATER_OFFSET: "has lost its head: run `tidings journals reset-head`",
    pb.REGISTER_MISMATCH: "has registers that do not match the check",
    pb.FRAGMENT_STORE_UNHEALTHY: "cannot use its store: run `tidings journals store-health`",
}


def status_of(error: errors.TidingsError) -> "pb.Status.ValueType":
    """The status that reports `error` in a reply. Raises it again if there is none."""
    for kind, status in _KINDS:
        if isinstance(error, kind):
            return status
    raise error


def error_of(journal: str, status: "pb.Status.ValueType", said: str = "") -> errors.TidingsError:
    kind = next((kind for kind, known in _KINDS if known == status), errors.UnavailableError)
    name = pb.Status.Name(status) if status in pb.Status.values() else status
    meaning = _MEANINGS.get(status, f"cannot be served now ({name}): try again")
    return kind(said or f"journal {journal} {meaning}")
