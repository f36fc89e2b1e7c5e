"""Defaults for the options of commands, from `[tool.samebits]` in the nearest pyproject.toml that has it."""

from __future__ import annotations

import functools
import os
import reprlib
import sys
from collections.abc import Callable
from typing import Any

import click

_FILE = "pyproject.toml"
#: These concern one call, or change what a script that reads our output gets.
_NEVER_DEFAULTS = ("--json", "--bisect", "--output", "--force", "--html", "--certificate", "--op-steps")


class ConfigError(click.ClickException):
    """A mistake in the file."""

    exit_code = 2


class ConfiguredCommand(click.Command):
    """A command whose options take their defaults from the file."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Asking for help works even if the file is broken."""
        if not ctx.resilient_parsing and not set(ctx.help_option_names) & set(args):
            ctx.default_map = _defaults(ctx)
        return super().parse_args(ctx, args)


def _defaults(ctx: click.Context) -> dict[str, Any]:
    """By parameter name. Every key is checked, whichever command it is for."""
    path, table = _nearest()
    group = ctx.find_root().command
    commands = group.commands.values() if isinstance(group, click.Group) else [group]
    options = {
        option.opts[-1].removeprefix("--"): option
        for command in commands
        for option in command.params
        if isinstance(command, ConfiguredCommand)
        and isinstance(option, click.Option)
        and option.opts[-1] not in _NEVER_DEFAULTS
    }
    found = {}
    for key, value in table.items():
        if key not in options:
            raise ConfigError(f"{path}: [tool.samebits] has the unknown key {key!r}; {hint(key, list(options))}")
        _learn_secrets(key, value)
        try:
            found[str(options[key].name)] = _checked(options[key], value, ctx)
        except click.BadParameter as error:
            raise ConfigError(f"{path}: [tool.samebits] has a bad value for {key}: {error.message}") from error
    return found


def _learn_secrets(key: str, value: Any) -> None:
    for each in value if isinstance(value, list) else [value]:
        if isinstance(each, str):
            from samebits.masking import learn

            learn([f"--{key}", each])


def together(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """One decorator that adds these options to a command, in this order."""
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


def hint(word: str, known: list[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or else all."""
    import difflib

    near = difflib.get_close_matches(word.lower(), known, n=1)
    return f"did you mean {near[0]!r}?" if near else f"the choices are {', '.join(sorted(known))}"


def _nearest() -> tuple[str, dict[str, Any]]:
    try:
        folder = os.getcwd()
    except FileNotFoundError:  # The command says so, once it knows in which form.
        return "", {}
    while not (os.path.isfile(path := os.path.join(folder, _FILE)) and (table := _read(path)) is not None):
        if folder == (folder := os.path.dirname(folder)):
            return "", {}
    return path, table


def _read(path: str) -> dict[str, Any] | None:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error}") from error
    try:
        tools = tomllib.loads(data.decode("utf-8-sig")).get("tool", {})
    except (ValueError, RecursionError) as error:
        from samebits.files.text import decoded

        # A project that does not use us is no concern of ours, even if its file is broken.
        if "samebits" not in decoded(data)[0]:
            return None
        if isinstance(error, UnicodeError):
            raise ConfigError(f"{path} is not UTF-8, as TOML must be; save it in that encoding") from error
        why = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise ConfigError(f"cannot read {path}: {why}") from error
    table = tools.get("samebits") if isinstance(tools, dict) else None
    if not isinstance(table, dict | None):
        raise ConfigError(f"{path}: tool.samebits must be a table, written [tool.samebits]")
    return table


def _checked(option: click.Option, value: Any, ctx: click.Context) -> Any:
    """Click would take 1.5 for 1, and true for a number."""
    kinds: tuple[type, ...]
    if option.is_flag:
        kinds, wanted = (bool,), "true or false"
    elif isinstance(option.type, click.IntRange):
        kinds, wanted = (int,), "a whole number"
    elif isinstance(option.type, click.FloatRange):
        kinds, wanted = (int, float), "a number"
    else:
        kinds, wanted = (str,), "a string or a list of strings" if option.multiple else "a string"
    values = value if option.multiple and isinstance(value, list) else [value]
    if any(type(each) not in kinds for each in values):
        raise click.BadParameter(f"it must be {wanted}, not {reprlib.repr(value)}")
    for each in values:
        if isinstance(each, str) and "\0" in each:
            raise click.BadParameter("it has a NUL character, which no command line can hold")
        if isinstance(each, int) and each.bit_length() > 64:
            raise click.BadParameter("it is too large")
        option.type.convert(each, option, ctx)
    return values if option.multiple else value
