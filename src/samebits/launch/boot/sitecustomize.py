"""Starts the probe in every Python process of a run, then steps aside for the `sitecustomize` that it shadows.

The interpreter may be of any age, and need not have samebits installed.
"""

import os
import sys


def _start():
    # type: () -> None
    import importlib.util

    package = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    spec = importlib.util.spec_from_file_location("samebits", os.path.join(package, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["samebits"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["samebits"])
    importlib.import_module("samebits.boot").start()


def _tell(error):
    # type: (Exception) -> None
    try:
        from samebits.recording.facts import ProbeFault
        from samebits.runtime import fault_reports, faults

        fault_reports.tell(ProbeFault(fault_reports.WHOLE_PROCESS, faults.describe(error)))
    except Exception:
        sys.stderr.write(
            "samebits: cannot start in " + sys.executable + ", which goes on without it: " + repr(error) + "\n"
        )


sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
if sys.version_info < (3, 10):  # noqa: UP036
    if os.environ.get("SAMEBITS_PINS"):
        sys.stderr.write("samebits: " + sys.executable + " is not pinned, since it is older than Python 3.10\n")
elif any(os.environ.get("SAMEBITS_" + name) for name in ("TRIAL", "PINS", "RECORD")):
    try:
        _start()
    except Exception as error:
        _tell(error)
_ours = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _ours)
