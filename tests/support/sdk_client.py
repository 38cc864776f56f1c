"""A small agent on the official SDKs, at their defaults: ``sdk_client.py WIRE [helper]``.

It trusts the SDK as most programs do: a stream that ends without an exception is taken for whole.
"""

import gc
import json
import os
import subprocess
import sys

MODEL = os.environ.get("MODEL", "m")
TASK = {"role": "user", "content": "Do the task."}


def chat(helper):
    import openai

    completions, messages = openai.OpenAI().chat.completions, [TASK]
    while True:
        text, call, arguments = "", None, ""
        if helper:
            with completions.stream(model=MODEL, messages=messages) as stream:
                chunks = [event.chunk for event in stream if event.type == "chunk"]
        else:
            chunks = completions.create(model=MODEL, messages=messages, stream=True)
        for delta in (choice.delta for chunk in chunks for choice in chunk.choices):
            text += delta.content or ""
            for part in delta.tool_calls or []:
                call, arguments = call or part.id, arguments + (part.function.arguments or "")
        if call is None:
            return text
        function = {"name": "bash", "arguments": arguments}
        messages.append({"role": "assistant", "tool_calls": [{"id": call, "type": "function", "function": function}]})
        messages.append({"role": "tool", "tool_call_id": call, "content": shell(json.loads(arguments))})


def responses(helper):
    import openai

    api, items = openai.OpenAI().responses, [TASK]
    while True:
        if helper:
            with api.stream(model=MODEL, input=items) as stream:
                events = list(stream)
                stream.get_final_response()
        else:
            events = list(api.create(model=MODEL, input=items, stream=True))
        done = [event.item for event in events if event.type == "response.output_item.done"]
        calls = [item for item in done if item.type == "function_call"]
        if not calls:
            return "".join(event.delta for event in events if event.type == "response.output_text.delta")
        for call in calls:
            items.append(
                {"type": "function_call", "call_id": call.call_id, "name": "bash", "arguments": call.arguments}
            )
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": shell(json.loads(call.arguments))}
            )


def messages(_):
    import anthropic

    api, history = anthropic.Anthropic().messages, [TASK]
    while True:
        with api.stream(model=MODEL, max_tokens=1000, messages=history) as stream:
            blocks = stream.get_final_message().content
        calls = [block for block in blocks if block.type == "tool_use"]
        if not calls:
            return "".join(block.text for block in blocks if block.type == "text")
        for call in calls:
            use = {"type": "tool_use", "id": call.id, "name": call.name, "input": call.input}
            result = {"type": "tool_result", "tool_use_id": call.id, "content": shell(call.input)}
            history += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]


def shell(arguments):
    return f"exit {subprocess.run(arguments['command'], shell=True, check=False).returncode}"


if __name__ == "__main__":
    gc.disable()  # importing an SDK is most of what these tests cost
    try:
        print(globals()[sys.argv[1].partition("-")[2]](len(sys.argv) > 2))
    except Exception as error:
        sys.exit(f"raised {type(error).__name__}: {error}")
    finally:
        gc.freeze()
