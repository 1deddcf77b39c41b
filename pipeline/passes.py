"""How executors get in at the brokers, without the driver's files and without its secret."""

import dataclasses
import hashlib
import os
from pathlib import Path
from typing import Final

from ..protocol.labels import Selector
from ..runtime.cache import private_cache
from ..runtime.credentials import Credentials, keys_and_authority
from ..runtime.secret import write_private
from ..runtime.tokens import Right

AUTHORITY_VARIABLE: Final = "TIDINGS_EXECUTOR_AUTHORITY"  # The certificate itself.
TOKEN_TTL_S: Final = 30 * 86400.0


def executor_environment(address: str) -> dict[str, str]:
    given = Credentials.from_environment()
    keys, authority = keys_and_authority(given, secure=address.startswith("https:"))
    rights = Right.LIST | Right.READ | Right.APPEND
    token = keys.mint(rights, Selector(), TOKEN_TTL_S) if keys else given.auth_token
    passed = {
        "TIDINGS_AUTH_TOKEN": token,
        AUTHORITY_VARIABLE: Path(authority).read_text() if authority else "",
    }
    return {name: value for name, value in passed.items() if value}


def own_credentials() -> Credentials:
    found = Credentials.from_environment()
    if not (authority := os.environ.get(AUTHORITY_VARIABLE, "").encode()):
        return found
    name = f"authority-{hashlib.sha256(authority).hexdigest()[:16]}.pem"
    path = write_private(private_cache("credentials") / name, authority)
    return dataclasses.replace(found, trusted_ca_file=path)
