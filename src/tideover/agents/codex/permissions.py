"""What Codex may do under ``run``. Its sandbox decides that, and a request to leave the sandbox is refused."""

from pathlib import Path

from tideover.agents.routing import folders, json_settings
from tideover.agents.routing.command_line import option, options_among, take_option
from tideover.agents.routing.json_settings import at, text_at
from tideover.agents.routing.permissions import MAY_WORK, Permissions, lifted_by, of_flags, powerless
from tideover.agents.routing.router import Router
from tideover.errors import TideoverError
from tideover.wires.payloads import Json, obj, objects

KEYS = ("sandbox_mode", "default_permissions")
_NO_SANDBOX = ("--dangerously-bypass-approvals-and-sandbox", "--yolo")
_FLAGS = ("-s", "--sandbox", "--approve-for-me", "--full-auto", *_NO_SANDBOX)
_WRITE, _FULL = "workspace-write", "danger-full-access"
_NEVER_ASK = ["-c", 'approval_policy="never"']
_WITHOUT_TMP = ("-c", "sandbox_workspace_write.exclude_slash_tmp=true")
_PROBE = ("/bin/sh", "-c", "echo started; test ! -w . || echo writable")
_WRONG_USAGE = 2


async def decide(router: Router, command: list[str], own: Json, given: Json, *, can_guard: bool) -> Permissions:
    """``own`` are its settings without a project's, and ``given`` are those of ``-c``."""
    situation = router.situation
    overrides = [word for each in take_option(command, "-c", "--config")[0] for word in ("-c", each)]
    theirs = [*options_among(command, _FLAGS), *(key for key in KEYS if key in given)]
    settings = json_settings.layered([own, *await _project_settings(router, overrides, strict=not theirs), given])
    by_flag = _mode_by_flag(command) or text_at(given, "sandbox_mode")
    profile = "" if by_flag else text_at(settings, "default_permissions")
    mode = by_flag or profile.removeprefix(":") or text_at(settings, "sandbox_mode") or _WRITE
    approval = [] if theirs else _NEVER_ASK
    if mode == _FULL:
        return Permissions(arguments=approval, summary=of_flags(theirs) if theirs else MAY_WORK)

    sandbox = [] if profile else ["-c", f'sandbox_mode="{mode}"']
    layer = ["-p", name] if (name := option(command, "-p", "--profile")) else []
    chosen = ["-P", profile] if profile else sandbox
    tried = await router.run("sandbox", *layer, *overrides, *chosen, "--", *_PROBE)
    said = tried.out.decode(errors="replace").splitlines() if tried else []
    if not theirs and (mode == "read-only" or (profile and "started" in said and "writable" not in said)):
        cause = f'its settings have {"default_permissions" if profile else "sandbox_mode"} = "{profile or mode}"'
        raise powerless(router.title, cause, lifted_by(f"--sandbox {_WRITE}"))
    if tried and "started" not in said and tried.status not in (0, _WRONG_USAGE):
        problem = f"Codex's sandbox cannot start here ({said[-1].strip() if said else f'status {tried.status}'})"
        is_bounded = can_guard or Path("/") in situation.allow_write
        # The write guard limits neither reading nor the network, so it cannot stand for a limit on those.
        if theirs or profile or at(settings, "sandbox_workspace_write", "network_access") is False or not is_bounded:
            raise TideoverError(f"{problem}. To run without it, end the command with: -- --sandbox {_FULL}")
        note = f"{problem}, so it runs without one, and its commands can use the network."
        return Permissions(arguments=["-c", f'sandbox_mode="{_FULL}"', *approval], summary=MAY_WORK, notes=[note])

    roots = [word for path in situation.allow_write for word in ("--add-dir", str(path)) if mode != "read-only"]
    if theirs:
        return Permissions(arguments=roots, summary=of_flags(theirs), own_sandbox=True, without_tmp=_WITHOUT_TMP)
    phrase = f"has the permissions of your profile {profile}" if profile else f"{MAY_WORK} in its sandbox"
    return Permissions(
        arguments=[*roots, *sandbox, *approval], summary=phrase, own_sandbox=True, without_tmp=_WITHOUT_TMP
    )


def _mode_by_flag(command: list[str]) -> str:
    if options_among(command, _NO_SANDBOX):
        return _FULL
    return option(command, "-s", "--sandbox") or (_WRITE if options_among(command, _FLAGS) else "")


def project_folders(directory: Path) -> list[Path]:
    found = [folder / ".codex" for folder in folders.up_to_the_top(directory) or [directory] if folder != Path.home()]
    return list(filter(Path.is_dir, found))


async def _project_settings(router: Router, overrides: list[str], *, strict: bool) -> list[Json]:
    """Only Codex knows whether it trusts a project. If ``strict``, limits that it would skip are an error."""
    directory = router.situation.directory
    if not project_folders(directory):
        return []
    questions: list[Json] = [
        {"id": 1, "method": "initialize", "params": {"clientInfo": {"name": "tideover", "version": "0"}}},
        {"method": "initialized"},
        {"id": 2, "method": "config/read", "params": {"cwd": str(directory), "includeLayers": True}},
    ]
    answer = await router.converse(["app-server", *overrides], questions, ("id", 2))
    if "result" not in answer:
        reason = text_at(answer, "error", "message") or "it gave no answer"
        raise TideoverError(f"Codex did not report this project's settings ({reason}); see `codex doctor`")
    found = []
    for layer in reversed(objects(at(answer, "result", "layers"))):
        if not (folder := text_at(layer, "name", "dotCodexFolder")):
            continue
        settings = obj(layer.get("config"))
        if not layer.get("disabledReason") or "--trust" in router.situation.command:
            found.append(settings)
        elif strict and (settings.keys() & KEYS or any(Path(folder).glob("rules/*.rules"))):
            raise TideoverError(
                f"Codex would ignore the limits in {folder}, since you have not told it to trust this project. "
                "To trust it from now on, end the command with: -- --trust"
            )
    return found
