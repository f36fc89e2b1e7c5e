"""Print docs/commands.md, from the click commands themselves."""

import inspect

import click

from samebits.cli import main


def cell(text):
    return text.replace("|", r"\|")


def option_row(option, context):
    names, meaning = option.get_help_record(context)
    meaning, _, remark = meaning.partition("  [")  # Click appends a range, or that the option is required.
    if remark:
        meaning += f" `[{remark}`"
    return f"| `{cell(names)}` | {cell(meaning)} |"


def section(name, command):
    context = click.Context(command, info_name=name)
    usage = " ".join(["samebits", name, *command.collect_usage_pieces(context)])
    rows = [option_row(each, context) for each in command.params if isinstance(each, click.Option) and not each.hidden]
    table = "\n".join(["| Option | Meaning |", "|---|---|", *rows])
    return f"## {name}\n\n```\n{usage}\n```\n\n{inspect.cleandoc(command.help)}\n\n{table}"


print("# Commands\n")
print("This is the text of each command's `--help`. `make reference` writes it from the code.")
print("[Configuration](configuration.md) says how to name a program, and how to give options a default.")
for name, command in main.commands.items():
    print(f"\n{section(name, command)}")
