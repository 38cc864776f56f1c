"""The commands for a shared proxy and its leases, and the scripted provider."""

import sys
import time
from typing import Annotated

import typer
from typer import Argument, Option

from tideover.cli import options
from tideover.cli.looping import run_loop, with_ledger
from tideover.cli.options import AsJson, ConfigFile, Delivery, Fallbacks, Lease, MaxCost, MaxTurns, Provider

PORT = 4141
Port = Annotated[int, Option(metavar="N", min=0, max=65535, help="The port. 0 takes a free one.")]

lease = typer.Typer(
    help="Make, list and revoke the leases of a shared proxy.",
    epilog="Example: tideover lease new --provider anthropic --lease 8h",
    no_args_is_help=True,
)


def serve(
    context: typer.Context,
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Port = PORT,
    config: ConfigFile = None,
) -> None:
    """Run a shared proxy, for agents on other machines.

    TIDEOVER_ADMIN_TOKEN opens its admin routes and pages. SIGTERM drains it.

    \b
    Example:
      tideover serve --host 0.0.0.0
    """
    from tideover.config import load
    from tideover.service import serve as listen

    if not run_loop(listen(load(options.config_file(context, config)), host, port, _say)):
        raise typer.Exit(1)


@lease.command("new")
def new_lease(
    context: typer.Context,
    provider: Provider = None,
    duration: Lease = None,
    max_turns: MaxTurns = None,
    max_cost: MaxCost = None,
    delivery: Delivery = None,
    fallbacks: Fallbacks = None,
    url: Annotated[
        str, Option("--url", metavar="URL", help="Where agents reach the server.")
    ] = f"http://127.0.0.1:{PORT}",
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """Make a lease, and print its token with the lines that point an agent at the server.

    \b
    Example:
      tideover lease new --provider anthropic --lease 8h --max-cost 20
    """
    from tideover.agents.shell_lines import shell_lines
    from tideover.config import check_url, load
    from tideover.leases.service import LeaseService
    from tideover.run.asking import make_request

    check_url(url, "--url")
    settings = load(options.config_file(context, config))
    ask = make_request(
        settings, lease=duration, max_turns=max_turns, max_cost=max_cost, delivery=delivery, fallbacks=fallbacks
    )
    ask.provider = provider
    grant = with_ledger(lambda ledger: LeaseService(settings, ledger, holds_keys=False).open(ask))
    if as_json:
        options.print_json({"id": grant.id, "token": grant.token, "expires_at": grant.expires_at})
    else:
        print(shell_lines(url.rstrip("/").removesuffix("/v1"), grant))


@lease.command("list")
def list_leases(as_json: AsJson = False) -> None:
    """List the leases that are in force.

    \b
    Example:
      tideover lease list
    """
    from tideover.ledger import history
    from tideover.report import tables, terminal

    listed = with_ledger(lambda ledger: ledger.read(history.in_force, time.time()))
    if as_json:
        options.print_json(listed)
    elif listed:
        tables.leases(terminal.console(), listed)
    else:
        print("No lease is in force.")


@lease.command("revoke")
def revoke_lease(lease_id: Annotated[str, Argument(metavar="ID", help="The lease's id, or its start.")]) -> None:
    """End a lease, its children and their calls in flight.

    \b
    Example:
      tideover lease revoke 3fa9
    """
    from tideover.config import Config
    from tideover.leases.service import LeaseService

    record = with_ledger(lambda ledger: LeaseService(Config(), ledger).revoke(lease_id))
    print(f"Lease {record.id} is over ({record.outcome}).")


def faults(
    names: Annotated[list[str] | None, Argument(metavar="[FAULT]...", help="One for each request, in order.")] = None,
    port: Port = 9000,
    tool: Annotated[
        list[str] | None, Option(metavar="COMMAND", help="Have the model run this first. Repeatable.")
    ] = None,
) -> None:
    """Serve a scripted provider that fails on cue, on every wire.

    \b
    In mid-answer: eof, torn, reset, drop, bare-done, error, hang, ping-hang,
                   cut-args, cut-after-tool, eof-after-tool
    By status:     overload, outage:90s, rate-limit:1s, overflow, no-credit,
                   unauthorized, usage-limit:90s
    Whole:         ok, silence:29s

    8xeof repeats a fault. After the list, every answer is whole.

    \b
    Example:
      tideover faults --port 9000 silence:40s 3xreset overload
    """
    from tideover.faults import model, script
    from tideover.faults.provider import ScriptedProvider
    from tideover.run.stop_signal import StopSignal

    provider = ScriptedProvider(
        script.parse(*names or []), model.runs(*tool or []), lambda prompt, fault: _say(f"{prompt.wire}: {fault.name}")
    )

    async def listen() -> None:
        halt = StopSignal()
        with halt.on_signals():
            async with provider.listening(port) as bound:
                print(f'[providers.faults]\nbase_url = "http://127.0.0.1:{bound}/v1"', flush=True)
                _say("Listening. Put those lines in a config file, and use -m faults/any.")
                await halt.wait()

    run_loop(listen())


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
