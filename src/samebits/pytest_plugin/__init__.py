"""The pytest plugin. pytest loads it into every suite, so it imports the rest only for a test that asks for it."""

from __future__ import annotations

from collections.abc import Callable

import pytest

_AFTER_PASSING = pytest.StashKey[Callable[[], None]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add --samebits-update."""
    parser.getgroup("samebits").addoption(
        "--samebits-update", action="store_true", help="Write the fingerprints of samebits_snapshot, and compare none."
    )


def pytest_configure(config: pytest.Config) -> None:
    """Declare the marker."""
    config.addinivalue_line("markers", "reproducible(runs=2): run the test again, and fail unless the bits agree")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    """Take over the running of a test that has the marker."""
    marker = item.get_closest_marker("reproducible")
    if marker is None or item.config.getoption("setuponly", False):
        return None
    from samebits.pytest_plugin.marker import run

    run(item, nextitem, marker)
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    """Once a test has passed, its unused snapshots may be dropped."""
    if call.when == "call" and call.excinfo is None and _AFTER_PASSING in item.stash:
        item.addfinalizer(item.stash[_AFTER_PASSING])


@pytest.fixture
def samebits_snapshot(request: pytest.FixtureRequest) -> Callable[..., None]:
    """`samebits_snapshot(value, name=None)` fails unless the value has the fingerprint that its file holds."""
    from samebits.pytest_plugin.snapshots import Snapshots

    snapshots = Snapshots(request.node, update=request.config.getoption("samebits_update"))
    request.node.stash[_AFTER_PASSING] = snapshots.drop_unused
    return snapshots
