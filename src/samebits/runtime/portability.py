"""Whether the portable kernels are in use, for those who must not import them to ask."""

import sys


def is_portable() -> bool:
    """Whether a portable context is open."""
    return bool(getattr(sys.modules.get("samebits.kernels.refusal"), "strictness", ()))
