"""The command line. Each command imports what it needs when it runs, so that ``--help`` is quick."""

import gc
import io
import logging
import os
import sys
from typing import Annotated

import typer

from tideover.cli import batching, changes, inspecting, pruning, resuming, running, serving, steering
from tideover.cli.options import ConfigFile
from tideover.cli.prompts import PromptCommand, TextCommand
from tideover.errors import TideoverError
from tideover.report import stderr, terminal
from tideover.verdicts import WRONG_USAGE

app = typer.Typer(
    help="Runs your coding agent unattended: by morning the work is done or explained, and nothing is lost.",
    epilog="Example: tideover demo",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(running.demo)
app.command(cls=PromptCommand)(running.run)
app.command(cls=batching.BatchCommand)(batching.batch)
app.command("exec", context_settings={"allow_interspersed_args": False})(running.execute)
app.command(cls=TextCommand)(resuming.resume)
app.command()(steering.watch)
app.command(context_settings={"ignore_unknown_options": True})(steering.extend)  # so that -5m is a wrong duration
app.command(cls=TextCommand)(steering.tell)
app.command()(steering.stop)
app.command()(inspecting.runs)
app.command()(inspecting.show)
app.command()(changes.diff)
app.command()(changes.undo)
app.command()(pruning.prune)
app.command()(serving.serve)
app.command()(serving.faults)
app.command()(inspecting.doctor)
app.add_typer(serving.lease, name="lease")


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"tideover {version('tideover')}")
        raise typer.Exit


@app.callback()
def _before(
    context: typer.Context,
    config: ConfigFile = None,
    _: Annotated[bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")] = False,
) -> None:
    context.obj = config


def main() -> None:
    # Until `run_loop`. Collecting among the imports took 0.93 s of CPU for `exec -- true`, against 0.76 s without.
    gc.disable()
    # Fill any closed standard stream, or a socket would get its number.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    stderr.install()
    logging.basicConfig(format="tideover: %(message)s")
    # Typer reads the signature of every command, in 14 ms, so leave it only the one that is named.
    named = [
        each
        for each in app.registered_commands
        if [each.name or getattr(each.callback, "__name__", "")] == sys.argv[1:2]
    ]
    app.registered_commands = named or app.registered_commands
    try:
        app(prog_name="tideover")
    except TideoverError as error:
        from tideover.report.words import safe

        print(f"tideover: {safe(str(error))}", file=sys.stderr)
        sys.exit(WRONG_USAGE)
    finally:
        terminal.print_line("", end="")  # Python's own flush at exit would complain of a closed pipe.
