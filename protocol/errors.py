"""The errors that users see. The message names cause and remedy; the class says what to do next.

Every class takes its message as the first argument, so that it crosses processes unchanged.
"""

from typing import ClassVar


class TidingsError(Exception):
    """The root of every error that Tidings raises on purpose."""

    retryable: ClassVar[bool] = False


class InvalidError(TidingsError, ValueError):
    """The input is malformed or past a limit. Nothing was changed."""


class ConflictError(TidingsError):
    """A spec was changed by someone else since the revision given. Nothing was changed."""


class NotFoundError(TidingsError):
    """No journal, application or shard has that name."""


class NotAllowedError(TidingsError):
    """The journal's flags, or the cluster's settings, forbid the operation."""


class NotOwnerError(NotAllowedError):
    """The journal's files belong to another cluster. They can be read, and nothing was changed."""


class TokenError(TidingsError):
    """The cluster needs a token, and the call had none that is valid."""


class RightsError(TokenError):
    """The token is valid, but does not grant this."""


class UnavailableError(TidingsError):
    """The cluster cannot answer now. An append that ends this way may still have committed."""

    retryable = True


class NotPrimaryError(UnavailableError):
    """The process asked does not lead that journal or shard any more."""


class InsufficientBrokersError(UnavailableError):
    """Fewer brokers are up than the journal's replication needs."""


class DiskError(UnavailableError):
    """A broker's disk is full or failing."""


class OutcomeUnknownError(UnavailableError):
    """An append may or may not have committed, and sending it again could write it twice."""

    retryable = False


class StoreError(TidingsError):
    """The fragment store failed or refused a request."""


class StoreBehindError(UnavailableError):
    """So much is waiting for the fragment store that the journal takes no more appends."""


class DamagedError(TidingsError):
    """Stored bytes are missing or fail their checksum. They are never served as data."""


class HeadLostError(TidingsError):
    """The journal's end is unknown, so appends are refused until `reset-head`."""


class RefusedError(TidingsError):
    """An append's condition did not hold. Nothing was written."""


class OffsetMismatchError(RefusedError):
    """The journal does not end at the offset that the append required."""


class RegisterMismatchError(RefusedError):
    """The journal's registers do not match the append's check."""

    def __init__(self, message: str, registers: tuple[tuple[str, str], ...] = ()) -> None:
        super().__init__(message)
        self.registers = registers


class RegistersFullError(RefusedError, InvalidError):
    """The append would take the journal's registers past their limit."""


class GapError(TidingsError):
    """The bytes at the offset read were pruned or lost. The journal goes on at `resume`."""

    def __init__(self, message: str, resume: int = 0) -> None:
        super().__init__(message)
        self.resume = resume

    @classmethod
    def at(cls, journal: str, offset: int, resume: int, cause: str) -> "GapError":
        return cls(
            f"offsets {offset} to {resume} of {journal} {cause}. Read on from {resume}.", resume
        )

    @property
    def what(self) -> str:
        """The message, for a reader that has a remedy of its own."""
        return str(self).removesuffix(f". Read on from {self.resume}.")


class ProgramError(TidingsError):
    """A program that Tidings runs, such as etcd or Java, is missing and could not be installed."""


class ShardFailedError(TidingsError):
    """A shard cannot go on: its consumer keeps raising, or its input or log cannot be read."""


class QueryError(TidingsError):
    """A query raised or passed its deadline. Its shard is unharmed."""
