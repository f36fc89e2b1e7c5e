"""The error that commands print without a traceback."""


class SamebitsError(Exception):
    """A problem that the user can act on. The message names its cause."""
