import json
import os

import pytest

from tideover import config
from tideover.agents.claude import layers as claude_layers
from tideover.agents.codex import route as codex_route
from tideover.agents.opencode import layers as opencode_layers
from tideover.agents.plan import plan_routes
from tideover.agents.routing import folders


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Plans a command on a machine that has only the given variables and files."""

    async def planned(command, env=None, files=None, settings=None, inside="work", **options):
        monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path / "home"), "PATH": "/nonexistent", **(env or {})})
        monkeypatch.setattr(os, "isatty", lambda _: True)
        monkeypatch.setattr(claude_layers, "MANAGED", tmp_path / "managed")
        monkeypatch.setattr(codex_route, "SYSTEM", tmp_path / "managed")
        monkeypatch.setattr(opencode_layers, "MANAGED", tmp_path / "managed")
        monkeypatch.setattr(folders, "MANAGED_PREFERENCES", tmp_path / "preferences")
        for path, content in ({"work/.git": ""} | (files or {})).items():
            (file := tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            text = json.dumps(content) if isinstance(content, dict) else content
            file.write_bytes(text.encode() if isinstance(text, str) else text)
        return await plan_routes(command, directory=tmp_path / inside, config=config.parse(settings or {}), **options)

    return planned
