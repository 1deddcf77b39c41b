import secrets

import pytest

from tidings.allocator.etcd import Etcd


@pytest.fixture
def name():
    """A name that no other test has, for an application and its journals."""
    return f"t{secrets.token_hex(4)}"


@pytest.fixture
async def etcd(etcd_endpoints):
    connected = Etcd(etcd_endpoints)
    yield connected
    await connected.close()
