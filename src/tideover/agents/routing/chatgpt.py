"""The ChatGPT login, which Codex, OpenCode and pi can all use."""

import base64

from tideover.wires.payloads import Json, load, obj

ADDRESS = "https://chatgpt.com/backend-api/codex"
ACCOUNT = "your ChatGPT login"
REGIONAL = "its ChatGPT workspace may keep data in one region, which the agent arranges only when it calls by itself"


def account(token: str) -> Json:
    """What a login's token says of its account, such as ``chatgpt_plan_type``."""
    try:
        claims = base64.urlsafe_b64decode(token.split(".")[1] + "==")
    except (IndexError, ValueError):
        return {}
    return obj(obj(load(claims)).get("https://api.openai.com/auth"))
