import pytest

import tidings


@pytest.fixture(scope="module")
def cluster(brokers):
    """Real brokers, without the Ray that Spark has no use for."""
    with tidings.connect(brokers.address) as connected:
        yield connected


@pytest.fixture
def name(request):
    return "spark/" + "".join(c if c.isalnum() else "-" for c in request.node.name)
