"""A scripted model: a function from a request to an answer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from tideover.wires.payloads import Json, load, obj

ANSWER = "The task is done, and this answer is whole."


@dataclass(frozen=True)
class Answer:
    text: str = ""
    tool: str | None = None
    arguments: Json | None = None
    cut_short: bool = False
    """It hit the output limit."""
    input_tokens: int = 1100
    refusal: str | None = None
    """A fault that is an HTTP status, such as ``overflow``, to send in place of an answer."""


@dataclass(frozen=True)
class Prompt:
    """One request, on any wire."""

    wire: str
    raw: bytes
    headers: dict[str, str]
    url: str
    at: float
    model_in_path: str | None = None
    stream_in_path: bool = False

    @cached_property
    def body(self) -> Json:
        return obj(load(self.raw))

    @property
    def model(self) -> str:
        return self.model_in_path or str(self.body.get("model"))

    @property
    def streaming(self) -> bool:
        return self.stream_in_path or self.body.get("stream") is True

    @cached_property
    def messages(self) -> list[Json]:
        messages = self.body.get("messages") or self.body.get("input") or self.body.get("contents")
        return [obj(message) for message in messages] if isinstance(messages, list) else []

    @cached_property
    def tool_results(self) -> int:
        contents = [message.get("content") or message.get("parts") for message in self.messages]
        parts = [part for content in contents if isinstance(content, list) for part in content]
        return sum(
            item.get("role") == "tool"
            or item.get("type") in ("tool_result", "function_call_output")
            or "functionResponse" in item
            for item in map(obj, self.messages + parts)
        )

    def shell(self, command: str, text: str = "I will run a command.") -> Answer:
        """A call to this client's shell tool."""
        agent = self.headers.get("user-agent", "").lower()
        if agent.startswith("codex"):
            return Answer(text, "exec_command", {"cmd": command})
        if agent.startswith("geminicli"):
            return Answer(text, "run_shell_command", {"command": command})
        if agent.startswith(("claude-cli", "opencode")):
            tool = "Bash" if agent.startswith("claude-cli") else "bash"
            return Answer(text, tool, {"command": command, "description": "Run the scripted command"})
        return Answer(text, "bash", {"command": command})


# Gemini CLI, when no model is named, first asks a small one how hard the task is.
_EASY_TASK = Answer('{"complexity_reasoning": "It is scripted.", "complexity_score": 1}')

Model = Callable[[Prompt], Answer]


def runs(*commands: str, answer: str = ANSWER) -> Model:
    """A model that runs each command in turn, and then answers. It repeats a call whose result it does not see."""

    def model(prompt: Prompt) -> Answer:
        if "complexity_score" in str(prompt.body.get("generationConfig")):
            return _EASY_TASK
        done = prompt.tool_results
        return prompt.shell(commands[done]) if done < len(commands) else Answer(answer)

    return model
