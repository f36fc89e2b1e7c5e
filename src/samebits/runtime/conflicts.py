"""Tells the user of a pinned run where a setting of theirs is at odds with a pin."""

from __future__ import annotations

import os

from samebits import variables
from samebits.recording.facts import Conflict
from samebits.recording.model import Site
from samebits.runtime import claims
from samebits.runtime.session import Session


def tell(session: Session, conflict: str, site: Site | None = None) -> None:
    """Once for the whole run: on standard error, or under a check as a note."""
    text = conflict if site is None else f"{_shown(site.file)}:{site.line}: {conflict}"
    if variables.PINS in os.environ and session.first_time(text):
        session.report(Conflict(text))
        tell_once(text)


def _shown(file: str) -> str:
    try:
        return os.path.relpath(file)
    except FileNotFoundError:  # The working folder is gone.
        return file


def tell_once(text: str) -> None:
    """On standard error, from one process of a pinned run."""
    if variables.PINS in os.environ:
        claims.say_once(text)
