"""Whether the portable kernels are in use, for those who must not import them to ask."""

import sys


def is_portable() -> bool:
    """Whether a portable context is open."""
    return bool(getattr(sys.modules.get("samebits.kernels.refusal"), "strictness", ()))


#: Follows the name of such an op.
ALLOWED = "is allowed to run PyTorch's kernel in portable mode, so its results may differ between machines"


def list_in_reports(what: str) -> None:
    """The probe puts its own function here."""
