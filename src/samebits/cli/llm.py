"""`samebits llm`"""

from __future__ import annotations

import contextlib
import math
import os
import re
import sys
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import click
from click.core import ParameterSource

from samebits.cli import reporting
from samebits.cli.config import together
from samebits.cli.report_files import PAGE
from samebits.errors import SamebitsError

if TYPE_CHECKING:
    from samebits.llm.responses import Collection
    from samebits.report.progress import Progress

_FIELDS = ("id", "run", "prompt", "response", "expected")
_GENERATING = {"model", "prompts", "runs", "max_new_tokens", "temperature", "seed", "chat"}
#: Each input, and the options that it takes beside those of all three.
_OPTIONS = {
    "--responses": {"responses", "run_column", "response_column"},
    "--endpoint": _GENERATING | {"endpoint", "concurrency", "retries", "timeout", "key_variable", "output"},
    "--model": _GENERATING | {"dtype", "portable"},
}
_DTYPES = ("float32", "bfloat16", "float16", "float64")


def _pattern(ctx: click.Context, param: click.Parameter, text: str | None) -> re.Pattern[str] | None:
    try:
        return None if text is None else re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise click.BadParameter(f"it is no regular expression: {error}") from error


def _url(ctx: click.Context, param: click.Parameter, url: str | None) -> str | None:
    with contextlib.suppress(ValueError):
        if url is None or ((parts := urlsplit(url)).scheme in ("http", "https") and parts.hostname and parts.port != 0):
            return url and url.rstrip("/").removesuffix("/chat/completions")
    raise click.BadParameter("it must be a URL such as http://localhost:8000/v1")


@click.command(short_help="Measure how often a language model's answers agree.")
@click.option("--model", metavar="NAME", help="A Hugging Face model or folder, or with --endpoint the server's model.")
@click.option("--endpoint", callback=_url, metavar="URL", help="An OpenAI-compatible server.")
@click.option("--responses", multiple=True, metavar="FILE...", help="Responses that were collected elsewhere.")
@click.option("--prompts", metavar="FILE", help="Text with one prompt a line, CSV or JSON Lines.")
@click.option("--runs", type=click.IntRange(min=2), metavar="N", help="The default is 9, or 5 with --endpoint.")
@click.option("--max-new-tokens", type=click.IntRange(min=1), default=64, metavar="N", help="The default is 64.")
@click.option("--temperature", type=click.FloatRange(min=0), default=0.0, metavar="T", help="The default is 0.")
@click.option("--seed", type=int, metavar="N", help="For sampling.")
@click.option("--chat/--no-chat", default=True, help="Whether a prompt is a user's message, or text to continue.")
@click.option("--dtype", type=click.Choice(_DTYPES), default=_DTYPES[0], help="The default is float32.")
@click.option("--portable", is_flag=True, help="Use the portable kernels.")
@click.option("--concurrency", type=click.IntRange(1, 1000), default=1, metavar="N", help="Requests at a time.")
@click.option("--retries", type=click.IntRange(min=0), default=4, metavar="N", help="For each request (default 4).")
@click.option("--timeout", type=click.FloatRange(0, min_open=True), default=600.0, metavar="SECONDS", help="Likewise.")
@click.option("--key-variable", default="OPENAI_API_KEY", metavar="NAME", help="The default is OPENAI_API_KEY.")
@click.option("-o", "--output", metavar="FILE", help="Save the server's responses here, and resume from here.")
@click.option("--answer", callback=_pattern, metavar="REGEX", help="Finds the answer in a response.")
@together(*(click.option(f"--{field}-column", metavar="NAME", help=f"The default is {field}.") for field in _FIELDS))
@reporting.report_options
@click.argument("more_responses", nargs=-1, metavar="")
def llm(
    answer: re.Pattern[str] | None, as_json: bool, html: str | None, more_responses: tuple[str, ...], **options: Any
) -> None:
    """Ask for each prompt several times, and report how often the responses agree, and where they part.

    A --model runs here, each time as a server might treat it: in a batch, padded, in chunks, from a cache, on other
    threads. --portable shows the cure.

    Exit status: 0 all responses agree, 1 some differ, 2 could not tell, 130 interrupted.
    """
    _check_usage(options, more_responses, html)
    options["responses"] += more_responses

    def work() -> int:
        from samebits.llm.metrics import score
        from samebits.report import agreement
        from samebits.report.progress import Progress, console

        with contextlib.closing(Progress()) as progress, contextlib.redirect_stdout(sys.stderr):
            found = score(_collect(options, progress), answer)
        if as_json:
            reporting.print_json(agreement.as_json(found))
        else:
            console().print(agreement.as_text(found))
        return reporting.after_writing(PAGE, html, lambda: agreement.as_page(found), reporting.status_of(found.verdict))

    reporting.exit_with(work, "; the same command goes on from the saved responses" if options["endpoint"] else "")


def _check_usage(options: dict[str, Any], more_responses: tuple[str, ...], html: str | None) -> None:
    mode = next((flag for flag in _OPTIONS if options[flag[2:]]), None)
    if mode is None:
        raise click.UsageError("give --model and --prompts, with or without --endpoint; or give --responses")
    if more_responses and mode != "--responses":
        raise click.UsageError(f"unexpected argument {more_responses[0]}")
    source = click.get_current_context().get_parameter_source
    for name in sorted(set().union(*_OPTIONS.values()) - _OPTIONS[mode]):
        if source(name) == ParameterSource.COMMANDLINE:
            raise click.UsageError(f"--{name.replace('_', '-')} does not go with {mode}")
    for name in ("model", "prompts"):
        if mode != "--responses" and not options[name]:
            raise click.UsageError(f"{mode} needs --{name}")
    for name in ("temperature", "timeout"):
        if not math.isfinite(options[name]):
            raise click.UsageError(f"--{name} must be a finite number")
    if source("key_variable") == ParameterSource.COMMANDLINE and options["key_variable"] not in os.environ:
        raise click.UsageError("--key-variable takes the name of an environment variable that is set")
    others = [*options["responses"], *more_responses, options["prompts"], options["output"]]
    if html and os.path.realpath(html) in map(os.path.realpath, filter(None, others)):
        raise click.UsageError(f"--html would overwrite {html}")


def _collect(options: dict[str, Any], progress: Progress) -> Collection:
    from samebits.llm import files
    from samebits.llm.responses import Decoding

    columns = files.Columns(**{field: options[f"{field}_column"] for field in _FIELDS})
    if options["responses"]:
        return files.read_responses(options["responses"], columns)
    notes: list[str] = []
    prompts = files.read_prompts(options["prompts"], columns, notes)
    decoding = Decoding(*(options[name] for name in ("max_new_tokens", "temperature", "seed", "chat")))
    try:
        if options["endpoint"]:
            from samebits.llm import remote

            names = ("endpoint", "model", "key_variable", "concurrency", "retries", "timeout")
            server = remote.Server(*(options[name] for name in names))
            found = remote.collect(server, prompts, decoding, options["runs"], options["output"], progress.count)
        else:
            from samebits.llm import local

            model = local.Model(options["model"], options["dtype"], options["portable"])
            found = local.collect(model, prompts, decoding, options["runs"], progress.show)
    except ModuleNotFoundError as error:
        raise SamebitsError(f"this needs the package {error.name}: pip install 'samebits[llm]'") from error
    found.notes += notes
    return found
