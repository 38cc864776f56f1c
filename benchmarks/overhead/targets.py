"""The peers, each as one process in front of the same provider."""

import contextlib
import sys

from benchmarks import programs
from benchmarks.load import Target
from tests.support.lab import KEY
from tests.support.services import Nginx, free_port


@contextlib.contextmanager
def nginx(provider):
    """Response buffering is off, connections are kept, and a request's body stays in memory."""
    port = free_port()
    http = f"""
        upstream provider {{ server 127.0.0.1:{provider.port}; keepalive 64; }}
        server {{
            listen 127.0.0.1:{port};
            client_max_body_size 64m;
            client_body_buffer_size 1m;
            location / {{
                proxy_pass http://provider;
                proxy_http_version 1.1;
                proxy_set_header Connection "";
                proxy_buffering off;
            }}
        }}"""
    with Nginx(http, port) as server:
        yield Target("nginx", programs.Program(server.process, port, None), KEY)


@contextlib.asynccontextmanager
async def litellm(provider):
    model = {"model": "openai/gpt-4o", "api_base": f"{provider.url}/v1", "api_key": KEY}
    passed = {"path": "/pass", "target": f"{provider.url}/v1/chat/completions", "headers": {}}
    settings = {
        "model_list": [{"model_name": "gpt-4o", "litellm_params": model}],
        "general_settings": {"pass_through_endpoints": [passed]},
    }
    async with programs.litellm_proxy(settings) as server:
        yield Target("LiteLLM, chat", server, KEY), Target("LiteLLM, pass-through", server, KEY, "/pass")


@contextlib.asynccontextmanager
async def bare(provider):
    async with programs.started([sys.executable, "-m", "benchmarks.overhead.bare", "{port}", provider.url]) as server:
        yield Target("A bare aiohttp relay", server, KEY)
