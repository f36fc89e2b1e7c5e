"""`@pytest.mark.reproducible`. Each run of the test is a trial, from its first function-scoped fixture to its teardown.

pytest has no public way to run a test again, so this file holds every private API of it that samebits uses.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from samebits.analysis.findings import DIVERGES, REPRODUCIBLE
from samebits.assertion import check_in_process, report
from samebits.errors import ReproducibilityWarning

_LATER_RUN = "the first run of this test passed; this is run {}, whose clock may be a day ahead, and faster"


def run(item: pytest.Item, nextitem: pytest.Item | None, marker: pytest.Mark) -> None:
    """Check the test, and report it to pytest as if it had run once."""
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    test = _Test(item)
    failure = test.check(marker)
    reports = test.reports
    if failure is not None:
        reports = [reports[0], _report(item, "call", lambda: pytest.fail(failure, pytrace=False)), reports[-1]]
    stopping = item.session.shouldfail or item.session.shouldstop
    wider = _report(item, "teardown", lambda: item.session._setupstate.teardown_exact(None if stopping else nextitem))
    for each in [*reports[:-1], wider if wider.failed else reports[-1]]:
        item.ihook.pytest_runtest_logreport(report=each)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)


def _report(item: pytest.Item, when: Any, action: Callable[[], None]) -> pytest.TestReport:
    call = pytest.CallInfo.from_call(action, when, reraise=(pytest.exit.Exception, KeyboardInterrupt))
    made: pytest.TestReport = item.ihook.pytest_runtest_makereport(item=item, call=call)
    return made


class _Test:
    def __init__(self, item: pytest.Item) -> None:
        self._item = item
        self._runs = 0
        #: Whether this run has passed so far, and whether all have, before `xfail` has its say.
        self._is_passing = self._all_passed = True
        self._observe: Callable[[], object] = lambda: None
        #: Those of the first run that did not pass, or else of the first.
        self.reports: list[pytest.TestReport] = []

    def check(self, marker: pytest.Mark) -> str | None:
        """Returns why the test fails, unless its reports say all."""
        runs = marker.kwargs.get("runs", 2)
        if marker.args or set(marker.kwargs) - {"runs"} or type(runs) is not int or runs < 2:
            self._run_once(lambda: None)
            return "the marker takes only a number of runs, at least 2, as in @pytest.mark.reproducible(runs=3)"
        try:
            outcome = check_in_process(self._run_once, runs)
        except ReproducibilityWarning as warning:  # Warnings are errors in this suite.
            return str(warning)
        if outcome.verdict == DIVERGES or (outcome.verdict != REPRODUCIBLE and self._all_passed):
            return report(outcome)
        return None

    def _run_once(self, observe: Callable[[], Any]) -> bool:
        item, plugins = self._item, self._item.config.pluginmanager
        self._observe, self._runs, self._is_passing = observe, self._runs + 1, True
        sections = len(item._report_sections)
        if self._runs > 1 and getattr(item, "cls", None) is not None:  # For a fresh instance of the class.
            vars(item).pop("_instance", None)
            item._obj = None  # type: ignore[attr-defined]
        plugins.register(self)
        try:
            # With the parent as the next item, only the test's own fixtures are torn down.
            reports = runtestprotocol(item, log=False, nextitem=item.parent)  # type: ignore[arg-type]
        finally:
            plugins.unregister(self)
        if not self.reports or (self._all_passed and not self._is_passing):
            self.reports = reports
            for failed in (each for each in reports if each.failed and self._runs > 1):
                failed.sections.append(("samebits", _LATER_RUN.format(self._runs)))
        if self._runs > 1:
            del item._report_sections[sections:]
        self._all_passed &= self._is_passing
        return self._is_passing

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        made = (yield).get_result()
        self._is_passing &= made.passed

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> Generator[None, Any, None]:
        if request.scope == "function":  # Wider fixtures come before these, and only in the first run.
            self._observe()
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, None]:
        self._observe()
        yield
