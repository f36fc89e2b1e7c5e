"""The command line: one file a command. Nothing heavy is imported before a command runs."""

import click

from samebits import __version__
from samebits.cli.check import check
from samebits.cli.run import run


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="samebits")
def main() -> None:
    """Make PyTorch runs reproducible, bit for bit."""


main.add_command(check)
main.add_command(run)
