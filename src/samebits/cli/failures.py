"""How a command ends when something goes wrong: with a short message, and a status that is no verdict."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import click

import samebits
from samebits.cli import streams
from samebits.errors import SamebitsError

COULD_NOT_TELL, SKIP_COMMIT, INTERRUPTED = 2, 125, 130
_DELETED = "the working folder has been deleted; change to one that exists"


@dataclass
class Call:
    """What a failure has to know about the command that was called. Its options fill it in as they are parsed."""

    command: str | None = None
    #: Whether a JSON object was asked for, and is still to be printed.
    owes_json: bool = False
    could_not_tell: int = COULD_NOT_TELL
    #: What there is to say after "interrupted".
    if_interrupted: str = ""


def this_call() -> Call:
    """That of the command that is running."""
    return click.get_current_context().ensure_object(Call)


class Commands(click.Group):
    """Every way out of a command leads through here."""

    def main(self, args: Sequence[str] | None = None, *more: Any, **options: Any) -> Any:
        streams.protect()
        if args is not None:  # Otherwise they are sys.argv, whose secrets are known.
            from samebits.masking import learn

            learn(args)
        call = Call()
        options |= {"standalone_mode": False, "obj": call}
        try:
            status = super().main(args, *more, **options)
        except SystemExit as ending:
            status = ending.code
        except (click.Abort, KeyboardInterrupt):
            streams.say(f"interrupted{call.if_interrupted}")
            status = INTERRUPTED
        except Exception as error:
            _tell(error, call)
            status = call.could_not_tell
        if problem := streams.lost_output():
            streams.say(f"samebits: cannot write to standard output: {problem}")
            status = status or call.could_not_tell
        sys.exit(status)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        ctx.ensure_object(Call).command = name
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (EOFError, BrokenPipeError) as error:  # Click has meanings of its own for these, and exits with 1.
            raise SamebitsError(reason_for(error)) from error
        except KeyboardInterrupt as error:  # Click would print an empty line.
            raise click.Abort from error


def insist_on_working_folder() -> None:
    """Raises SamebitsError if it has been deleted."""
    if _is_folder_gone():
        raise SamebitsError(_DELETED)


def _is_folder_gone() -> bool:
    try:
        os.getcwd()
    except FileNotFoundError:
        return True
    return False


def reason_for(error: Exception) -> str:
    """What to tell the user about it."""
    import sqlite3
    import traceback

    from samebits.masking import masked_copy

    if isinstance(error, SamebitsError):
        return f"{_DELETED} ({error})" if _is_folder_gone() and _DELETED not in str(error) else str(error)
    if _is_folder_gone():
        return _DELETED
    if isinstance(error, OSError | sqlite3.OperationalError):
        return str(error)
    if isinstance(error, MemoryError):
        return "there is not enough memory"
    package = os.path.dirname(samebits.__file__)
    if isinstance(error, ImportError) and not (error.name or "").startswith("samebits"):
        return f"a package that samebits needs is missing or broken: {error}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(package)]
    where = f" at {os.path.relpath(frames[-1].filename, package)}:{frames[-1].lineno}" if frames else ""
    what = " ".join(masked_copy(str(error)).split())[:300]
    return f"this is a bug in samebits {samebits.__version__}; please report it: {type(error).__name__}{where}: {what}"


def _tell(error: Exception, call: Call) -> None:
    if isinstance(error, click.ClickException) and not _is_folder_gone():
        error.show(text := io.StringIO())
        streams.say(text.getvalue().rstrip("\n"))
        return
    reason = reason_for(error)
    streams.say(f"samebits: {reason}")
    if call.owes_json:
        with contextlib.suppress(Exception):  # What has failed may be the very code that makes the JSON.
            click.echo(_as_json(call.command, reason))


def _as_json(command: str | None, reason: str) -> str:
    if command == "llm":
        from samebits.report import agreement

        return agreement.as_json(None, reason)
    if command == "doctor":
        from samebits.report import doctor

        return doctor.as_json({}, reason)
    from samebits.analysis.findings import Outcome
    from samebits.report import as_json

    return as_json.render(Outcome(reason=reason), None)
