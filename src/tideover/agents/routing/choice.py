"""Decides whether the user has chosen a provider, which then takes the place of the agent's own set-up."""

from dataclasses import replace

import msgspec

from tideover import config as configuration
from tideover.agents.routing.router import Router
from tideover.config import Config, split_model
from tideover.errors import TideoverError
from tideover.providers.routes import host_of

OWN_SET_UP = "own"
"""As ``--provider``, it makes the config file choose nothing."""
_WAYS_BACK = {"the config file": f"give --provider {OWN_SET_UP}", "the parent run": "start it outside that run"}


class Choice(msgspec.Struct, frozen=True):
    provider: str | None
    """``None`` leaves it to the lease: the parent run's provider, or the shared proxy's default."""
    model: str | None
    source: str
    """What chose it, for messages."""
    binding: bool = True
    """It holds for every agent that the command starts. A choice by the config file is made anew for each."""


def choose(
    router: Router, provider: str | None, model: str | None, *, remote: bool, inherits: bool, has_set_up: bool
) -> Choice | None:
    """``provider`` and ``model`` are the options as typed. ``None`` leaves the agent to its own set-up.

    A ``remote`` proxy knows providers that we do not. A run that ``inherits`` has the provider of the run around it.
    """
    config = router.situation.config
    if provider is not None:
        provider = provider.strip().lower()
        if provider != OWN_SET_UP or provider in config.providers:
            return Choice(provider, model, "--provider")
        if remote:
            raise TideoverError(f"--provider {OWN_SET_UP} cannot be used with a shared proxy, which relays nothing")
        return None
    if model is not None and ("/" in model or not has_set_up):
        provider, name = split_model(model)
        # An agent with one wire has no other way to reach a built-in provider that is not its vendor.
        other_vendor = router.wire is not None and provider != router.vendor and _speaks(config, provider, router)
        if remote or inherits or not has_set_up or other_vendor or is_defined(config, provider):
            return Choice(provider, name, "-m")
    if inherits:
        return Choice(None, model, "the parent run")
    if not has_set_up:
        provider, name = split_model(config.model) if config.model else (None, "")
        return Choice(provider, name or None, "the config file")
    return _for_shared_proxy(router, model) if remote else by_config(router, model)


def _for_shared_proxy(router: Router, model: str | None) -> Choice:
    """A shared proxy relays nothing, so one of its providers has to be named."""
    named = router.named_provider()
    if named is None and (configured := _default_model(router)):
        return Choice(configured.provider, model or configured.model, "--proxy")
    return Choice(named or router.default_provider(), model, "--proxy")


def by_config(router: Router, model: str | None) -> Choice | None:
    """The provider of the config file's ``model``, or else the agent's own provider if the file defines it."""
    config, named = router.situation.config, router.named_provider()
    if named is None and model is None and (configured := _default_model(router)):
        return configured if _is_ready(router, configured.provider or "") else None
    if router.wire is None and model is not None and "/" in model:
        return None  # it names a provider of the agent's own
    provider = named or router.default_provider()
    if provider and is_defined(config, provider) and _is_ready(router, provider):
        return Choice(provider, model, "the config file", binding=False)
    return None


async def reviewed(choice: Choice, router: Router, *, remote: bool) -> tuple[Choice | None, list[str]]:
    """Compare a choice with the agent's own set-up. Return what still holds of it, and the warnings."""
    config, warnings = router.situation.config, []
    try:
        alone = await type(router)(replace(router.situation, may_ask=False)).destinations()
    except TideoverError as error:
        return choice, [str(error)]
    ours = config.providers.get(choice.provider or "")
    for own in alone[:1] if router.name else alone:
        host = host_of(own.request.base_url or "")
        same_key = ours is not None and ours.api_key_env in own.variables
        same_place = ours is not None and host == host_of(ours.base_url) and (same_key or not ours.api_key_env)
        if own.mode == "kept" or not own.displaceable or same_place:
            continue
        if same_key and not choice.binding and not is_defined(config, choice.provider or ""):
            return None, []  # the variable holds the key of the agent's gateway, which the vendor must not be sent
        chosen = f"provider {choice.provider}" if choice.provider else "the lease's provider"
        owner = "agent" if router.name else "command"
        way_back = _WAYS_BACK.get(choice.source, f"leave out {choice.source}")
        if router.situation.driven and not remote and choice.source != "the parent run":
            way_back = "give -m with one of its own models"
        warnings.append(
            f"{chosen}, chosen by {choice.source}, takes the place of the {owner}'s "
            f"own set-up{f' at {host}' if host else ''}. To keep that set-up, {way_back}."
        )
    return choice, warnings


def is_defined(config: Config, provider: str) -> bool:
    """Whether the config file says where a provider is or how to sign in there. A price alone does not."""
    ours, built_in = config.providers.get(provider), configuration.parse({}).providers.get(provider)
    if ours is None or built_in is None:
        return ours is not None
    return (ours.base_url, ours.api_key_env) != (built_in.base_url, built_in.api_key_env)


def _default_model(router: Router) -> Choice | None:
    config = router.situation.config
    if config.model is None:
        return None
    provider, model = split_model(config.model)
    return Choice(provider, model, "the config file", binding=False) if _speaks(config, provider, router) else None


def _speaks(config: Config, provider: str, router: Router) -> bool:
    return provider in config.providers and (router.wire is None or router.wire in config.wires(provider))


def _is_ready(router: Router, provider: str) -> bool:
    """Without a key for the agent's own vendor, the agent's login is the only way there."""
    variable = router.situation.config.provider(provider).api_key_env
    return provider != router.vendor or not variable or bool(router.situation.get(variable))
