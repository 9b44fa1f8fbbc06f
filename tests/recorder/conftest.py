import pytest


@pytest.fixture(params=["native", "portable"], scope="module")
def hook(request: pytest.FixtureRequest) -> str:
    return request.param
