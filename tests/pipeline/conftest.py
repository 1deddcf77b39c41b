import pytest


@pytest.fixture(scope="module")
def cluster(bare_cluster):
    return bare_cluster


@pytest.fixture
def name(request):
    return "spark/" + "".join(c if c.isalnum() else "-" for c in request.node.name)
