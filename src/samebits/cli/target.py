"""The program that a command runs: `script.py ARGS`, `notebook.ipynb`, `-m module ARGS` or `-- any command`."""

from __future__ import annotations

import importlib.util
import os
import re
import shlex
import shutil
import sys
from typing import Any, NamedTuple

import click

from samebits.cli.config import ConfiguredCommand
from samebits.errors import SamebitsError
from samebits.runtime import notebooks


class TargetCommand(ConfiguredCommand):
    """Our options stop where the target starts. The target arrives as the `command` parameter, ready to run."""

    def start_of_target(self, args: list[str]) -> int:
        """The number of words that are ours."""
        options = [param for param in self.params if isinstance(param, click.Option) and not param.is_flag]
        takes_value = {name for option in options for name in option.opts}
        at, arguments = 0, sum(isinstance(param, click.Argument) for param in self.params)
        while at < len(args) and args[at] != "--" and not args[at].startswith("-m"):
            if not args[at].startswith("-") and (arguments := arguments - 1) < 0:
                break
            at += 2 if args[at] in takes_value else 1
        return at

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = self.start_of_target(args)
        rest = super().parse_args(ctx, args[:at])
        if not ctx.resilient_parsing:
            ctx.params["command"] = _command(args[at:], ctx)
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "SCRIPT [ARGS] | -m MODULE [ARGS] | -- COMMAND"]


class Target(NamedTuple):
    """A command that is ready to run, and the variables to add for it."""

    command: list[str]
    environment: dict[str, str]


class QuotedTarget(click.ParamType):  # type: ignore[type-arg]
    """A target in one argument. It may begin with NAME=VALUE, and a command needs no -- there."""

    name = "target"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Target:
        assert ctx is not None
        try:
            words = [value] if os.path.exists(value) else shlex.split(value)
        except ValueError as error:
            self.fail(f"{value.strip()!r}: {error}", param, ctx)
        from samebits.masking import learn

        learn(words)
        if sign := next((word for word in words if word in ("&&", "||", "|", ";", ">", "<")), None):
            self.fail(
                f"a target is not run by a shell, so {sign} means nothing there; write sh -c 'COMMANDS'", param, ctx
            )
        environment = {}
        while words and (found := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", words[0], re.DOTALL)):
            if os.path.exists(words[0]):
                break
            environment[found[1]], words = found[2], words[1:]
        words[:1] = map(os.path.expanduser, words[:1])
        if words and not words[0].endswith((".py", ".ipynb")) and _find(words[0]):
            words.insert(0, "--")
        return Target(_command(words, ctx), environment)


def as_typed(command: list[str]) -> str:
    """The target, as it follows the options of a command, without its secrets."""
    command = notebooks.without_runner(command)
    is_python = command[0] == sys.executable and (command[1:2] == ["-m"] or not "".join(command[1:2]).startswith("-"))
    return _as_line(command[1:] if is_python else ["--", *command])


def _as_line(words: list[str]) -> str:
    from samebits.masking import masked

    return shlex.join(masked(words))


def _command(target: list[str], ctx: click.Context) -> list[str]:
    if target in ([], ["--"], ["-m"]):
        raise click.UsageError("name the program: train.py, -m package.train, or -- any command", ctx)
    first = target[0]
    if first.startswith("-m"):
        return [sys.executable, *target]
    if first == "--":
        return _any_command(target[1:], ctx)
    if not os.path.exists(first):
        hint = f"; to run a command, put -- before it: -- {_as_line(target)}" if _find(first) else ""
        raise click.UsageError(f"there is no file {first}{hint}", ctx)
    if first.endswith(".ipynb"):
        return _notebook(target, ctx)
    if first.endswith((".sh", ".bash")):
        raise click.UsageError(f"{first} is a shell script; run it as a command: -- bash {_as_line(target)}", ctx)
    if os.path.isdir(first) and not os.path.exists(os.path.join(first, "__main__.py")):
        raise click.UsageError(f"{first} is a folder without a __main__.py; name the script to run", ctx)
    return [sys.executable, *target]


def _notebook(target: list[str], ctx: click.Context) -> list[str]:
    path, *arguments = target
    if arguments:
        raise click.UsageError(f"a notebook takes no arguments; samebits's own options go before {path}", ctx)
    try:
        cells = notebooks.read(path)
    except SamebitsError as error:
        raise click.UsageError(str(error), ctx) from error
    if not cells:
        raise click.UsageError(f"{path} has no code to run", ctx)
    if importlib.util.find_spec("IPython") is None:
        install = shlex.join([sys.executable, "-m", "pip", "install", "ipython"])
        raise click.UsageError(f"running a notebook needs IPython: {install}", ctx)
    notebooks.remember(os.path.abspath(path), cells)  # A report quotes what ran, even if it is edited meanwhile.
    return notebooks.command(path)


def _any_command(words: list[str], ctx: click.Context) -> list[str]:
    if found := _find(words[0]):
        return words if shutil.which(words[0]) else [found, *words[1:]]
    if words[0].endswith(".py") and os.path.isfile(words[0]):
        return [sys.executable, *words]
    if words[0].endswith(".ipynb") and os.path.isfile(words[0]):
        return _notebook(words, ctx)
    problem = "is not executable" if os.path.isfile(words[0]) else "was not found"
    raise click.UsageError(f"the command {words[0]} {problem}", ctx)


def _find(program: str) -> str | None:
    """On PATH, or else beside this interpreter, for an environment that is not activated."""
    return shutil.which(program) or shutil.which(program, path=os.path.dirname(sys.executable))
