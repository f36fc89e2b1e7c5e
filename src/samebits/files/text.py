"""Turns the bytes of a user's text file into text."""

from __future__ import annotations

import json

from bs4.dammit import UnicodeDammit


def decoded(data: bytes) -> tuple[str, bool]:
    """The text, and whether it was Unicode. Anything else is read as Windows-1252, or as Latin-1 if it cannot be."""
    if not data:  # The library would warn of characters that it has replaced.
        return "", True
    # These are tried in order. A statistical detector would misread short files.
    found = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "windows-1252", "latin-1"])
    return found.unicode_markup or "", found.original_encoding not in ("windows-1252", "latin-1")
