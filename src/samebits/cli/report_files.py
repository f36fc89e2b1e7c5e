"""The files that --html and --certificate name. A slip of the fingers must not cost a script or a recording."""

from __future__ import annotations

import json
import os
import re
import stat
import sys
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

import click

from samebits.errors import SamebitsError
from samebits.files.replacing import replacing, standard_stream

#: How every page of every release begins and ends.
_PAGE_START = re.compile(rb'\s*<!doctype html>\s*<html lang="en">.*?<title>[^<]*samebits \w+</title>', re.DOTALL)
_PAGE_END = re.compile(rb"Made by samebits [^<]+</p>\s*</main>\s*</body>\s*</html>\s*\Z")
_ENDS_BYTES = 1024


def _is_page(file: BinaryIO) -> bool:
    start = file.read(_ENDS_BYTES)
    file.seek(max(0, os.fstat(file.fileno()).st_size - _ENDS_BYTES))
    return bool(_PAGE_START.match(start) and _PAGE_END.search(file.read()))


def _is_certificate(file: BinaryIO) -> bool:
    from samebits.report.certificate import PREDICATE_TYPE

    if b'"_type"' not in file.read(_ENDS_BYTES):  # It may be a data set of any size.
        return False
    file.seek(0)
    try:
        content = json.load(file)
    except (ValueError, RecursionError):
        return False
    is_ours = isinstance(content, dict) and content.get("predicateType") == PREDICATE_TYPE
    return is_ours and content.keys() == {"_type", "subject", "predicateType", "predicate"}  # And no signature.


class ReportFile(NamedTuple):
    """A kind of file, and how to know one that samebits wrote."""

    noun: str
    is_ours: Callable[[BinaryIO], bool]

    def check_option(self, ctx: click.Context, param: click.Parameter, path: str | None) -> str | None:
        """For click to call before the runs, which may take hours."""
        if path is not None:
            try:
                self._check(path)
            except SamebitsError as error:
                raise click.BadParameter(str(error)) from error
        return path

    def write(self, path: str, text: str) -> None:
        """Raises SamebitsError, and then leaves what was there whole."""
        data = text.encode(errors="replace")
        try:
            if (number := standard_stream(path)) or _is_stream(path):
                sys.stdout.flush()
                with open(number or path, "wb", closefd=not number) as stream:
                    stream.write(data)
            else:
                with replacing(path) as file:
                    file.write(data)
                    self._check(path)  # Again, since the program or another job may have made it meanwhile.
        except OSError as error:
            raise SamebitsError(f"cannot write {path}: {error.strerror}") from error

    def _check(self, path: str) -> None:
        if standard_stream(path) or _is_stream(path):
            return
        folder = os.path.dirname(os.path.realpath(path))
        is_folder = not os.path.basename(path) or os.path.isdir(path)
        if is_folder or not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
            raise SamebitsError(f"{path!r} is a folder, or is not in one that exists and can be written")
        try:
            with open(path, "rb") as file:
                is_empty = os.path.isfile(path) and not os.fstat(file.fileno()).st_size
                if not (is_empty or self.is_ours(file)):
                    raise SamebitsError(f"{path} exists, and is no earlier {self.noun} of samebits; name another file")
        except FileNotFoundError:
            return
        except OSError as error:
            raise SamebitsError(f"cannot use {path}: {error.strerror}") from error
        if not os.access(path, os.W_OK):
            raise SamebitsError(f"{path} is read-only")


PAGE, CERTIFICATE = ReportFile("page", _is_page), ReportFile("certificate", _is_certificate)


def _is_stream(path: str) -> bool:
    """A pipe, a terminal or /dev/null, which holds nothing to lose."""
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISCHR(mode)
