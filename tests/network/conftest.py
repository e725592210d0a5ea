import pytest

from harness.network import Site
from netlab.lab import Lab, UnavailableError


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Which parts the kernel has shows only when a test asks for them."""
    try:
        return (yield)
    except UnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture
def lab(mounts):
    """It goes only after the servers in it."""
    try:
        return mounts.enter_context(Lab())
    except UnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture
def site(lab, folder, mounts, sidecars, engines):
    return Site(lab, folder, mounts, sidecars, engines)


@pytest.fixture
def patient_peers(site):
    """By default an owner answers within a second, without what a busy disk has yet to read."""
    site.env["KVRING_PEER_TIMEOUT"] = "60s"
