"""The environment of a trial chooses the instruction set. This reports what it came to."""

from typing import NamedTuple

from samebits.runtime.imports import when_imported
from samebits.runtime.session import Session


class Capability(NamedTuple):
    """PyTorch's name for the kernels that it has chosen."""

    name: str


def install(session: Session) -> None:
    """Report it once the program imports PyTorch."""
    when_imported("torch", lambda torch: session.report(Capability(torch.backends.cpu.get_cpu_capability())))
