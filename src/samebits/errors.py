"""The errors and warnings of samebits. Commands print the errors without a traceback."""


class SamebitsError(Exception):
    """A problem that the user can act on. The message names its cause."""


class NotPortableError(SamebitsError):
    """Inside `samebits.portable()`, the program did something whose bits may depend on the machine."""


class ReplicaMismatchError(SamebitsError):
    """The ranks of a `samebits.DataParallel` hold different weights, or are at different batches."""


class CheckpointError(SamebitsError):
    """No checkpoint is whole, or the newest does not fit the program."""


class NotPortableWarning(UserWarning):
    """Something whose bits may depend on the machine was allowed to go on."""


class ReproducibilityWarning(UserWarning):
    """Something could not be pinned, or could not be observed."""
