"""Claude Code on a cloud. A ``CLAUDE_CODE_USE_`` switch selects each, and each has an address variable of its own."""

import configparser
from pathlib import Path
from typing import Literal

from tideover.agents.claude.layers import Layers
from tideover.agents.routing import json_settings, parent_run
from tideover.agents.routing.destination import Destination, direct, relayed
from tideover.agents.routing.router import Situation
from tideover.providers import sigv4
from tideover.providers.routes import AwsKeys, SigV4

SWITCHES = {
    "CLAUDE_CODE_USE_BEDROCK": "bedrock",
    "CLAUDE_CODE_USE_FOUNDRY": "foundry",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS": "anthropic-aws",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD": "anthropic-google-cloud",
    "CLAUDE_CODE_USE_MANTLE": "mantle",
    "CLAUDE_CODE_USE_VERTEX": "vertex",
    "CLAUDE_CODE_USE_GATEWAY": "claude-gateway",
    "CLAUDE_CODE_USE_GATEWAY_AUTH": "claude-gateway",
}
# For each service on AWS: the address variable, the default address, the bearer key's variable, and its SigV4 name.
_AWS: dict[str, tuple[str, str, str, Literal["bedrock", "bedrock-mantle", "aws-external-anthropic"]]] = {
    "bedrock": (
        "ANTHROPIC_BEDROCK_BASE_URL",
        "https://bedrock-runtime.{}.amazonaws.com",
        "AWS_BEARER_TOKEN_BEDROCK",
        "bedrock",
    ),
    "mantle": (
        "ANTHROPIC_BEDROCK_MANTLE_BASE_URL",
        "https://bedrock-mantle.{}.api.aws/anthropic",
        "AWS_BEARER_TOKEN_BEDROCK",
        "bedrock-mantle",
    ),
    "anthropic-aws": (
        "ANTHROPIC_AWS_BASE_URL",
        "https://aws-external-anthropic.{}.api.aws",
        "ANTHROPIC_AWS_API_KEY",
        "aws-external-anthropic",
    ),
}
_AWS_ENDPOINT_SETTINGS = ("endpoint_url", "services", "use_fips_endpoint", "use_dualstack_endpoint")
_AWS_ENDPOINT_VARIABLES = (
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
    "AWS_USE_FIPS_ENDPOINT",
    "AWS_USE_DUALSTACK_ENDPOINT",
)
_VERTEX_HOSTS = {
    "global": "aiplatform.googleapis.com",
    "us": "aiplatform.us.rep.googleapis.com",
    "eu": "aiplatform.eu.rep.googleapis.com",
}
_SEVERAL_REGIONS = "its models are in several regions, and it takes only one address"


def destinations(layers: Layers, situation: Situation) -> list[Destination]:
    """One for each cloud that is switched on."""
    return [_destination(name, layers, situation) for switch, name in SWITCHES.items() if layers.is_on(switch)]


def _destination(name: str, layers: Layers, situation: Situation) -> Destination:
    if name in _AWS:
        return _aws(name, layers, situation)
    if name == "vertex":
        return _vertex(layers.env)
    if name == "foundry":
        return _foundry(layers.env)
    return direct(name, "", "tideover cannot relay this service")


def _vertex(env: dict[str, str]) -> Destination:
    slot, region = "ANTHROPIC_VERTEX_BASE_URL", env.get("CLOUD_ML_REGION", "us-east5")
    address = env.get(slot) or f"https://{_VERTEX_HOSTS.get(region, f'{region}-aiplatform.googleapis.com')}/v1"
    if slot not in env and any(name.startswith("VERTEX_REGION_") and env[name] != region for name in env):
        return direct("vertex", address, _SEVERAL_REGIONS)
    return relayed("vertex", address, env, slot=slot)


def _foundry(env: dict[str, str]) -> Destination:
    slot, resource = "ANTHROPIC_FOUNDRY_BASE_URL", env.get("ANTHROPIC_FOUNDRY_RESOURCE")
    address = env.get(slot) or (f"https://{resource}.services.ai.azure.com/anthropic" if resource else "")
    return relayed("foundry", address, env, slot=slot, variables=["ANTHROPIC_FOUNDRY_API_KEY"])


def _aws(name: str, layers: Layers, situation: Situation) -> Destination:
    (slot, default, bearer, service), env = _AWS[name], layers.env
    profile = _aws_profile(env)
    region = env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION") or profile.get("region") or "us-east-1"
    address = env.get(slot) or default.format(region)
    unsigned = bearer in env or layers.is_on(f"CLAUDE_CODE_SKIP_{name.upper().replace('-', '_')}_AUTH")
    moved = env.keys() & _AWS_ENDPOINT_VARIABLES or profile.keys() & _AWS_ENDPOINT_SETTINGS
    if slot not in env and moved:
        return direct(name, "", "its AWS settings choose an endpoint of their own")
    if env.get("ANTHROPIC_SMALL_FAST_MODEL_AWS_REGION", region) != region and not (slot in env and unsigned):
        return direct(name, address, _SEVERAL_REGIONS)
    if unsigned:
        return relayed(name, address, env, slot=slot, variables=[bearer])
    if layers.settings.get("awsCredentialExport"):
        return direct(name, address, "only Claude Code sees the credentials of its awsCredentialExport")
    if not sigv4.available():
        return direct(
            name, address, "to sign its calls, it needs the extra tideover[aws]: in its clone, pipx install -f '.[aws]'"
        )
    keys = None
    if "AWS_PROFILE" not in env and "AWS_ACCESS_KEY_ID" in env and "AWS_SECRET_ACCESS_KEY" in env:
        keys = AwsKeys(env["AWS_ACCESS_KEY_ID"], env["AWS_SECRET_ACCESS_KEY"], env.get("AWS_SESSION_TOKEN"))
    elif differing := _unlike_the_proxys(env, situation):
        return direct(name, address, f"its {differing[0]} is not tideover's, so only it can sign its calls")
    terms = SigV4(region=region, service=service, profile=env.get("AWS_PROFILE"), keys=keys)
    return relayed(name, address, env, slot=slot, sigv4=terms)


def _unlike_the_proxys(env: dict[str, str], situation: Situation) -> list[str]:
    """The variables that would make the proxy find other credentials. A profile's name is passed on to it."""
    its, proxys = parent_run.aws_checksums(env), situation.proxys_aws
    passed_on = {"AWS_PROFILE"} & env.keys()
    return sorted(name for name in {*its, *proxys} - passed_on if its.get(name) != proxys.get(name))


def _aws_profile(env: dict[str, str]) -> dict[str, str]:
    """The settings of the AWS profile in use. A file that AWS's own libraries could not read has none."""
    parser, name = configparser.RawConfigParser(strict=False), env.get("AWS_PROFILE", "default")
    try:
        parser.read_string(json_settings.text_of(Path(env.get("AWS_CONFIG_FILE") or Path.home() / ".aws/config")))
    except configparser.Error:
        return {}
    return next((dict(parser[section]) for section in (f"profile {name}", name) if section in parser), {})
