"""``ask.py WIRE`` streams one answer to the prompt on standard input, with an official SDK at its defaults."""

import sys

TOKENS = 80


def chat(messages):
    import openai

    chunks = openai.OpenAI().chat.completions.create(model="m", messages=messages, max_tokens=TOKENS, stream=True)
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def responses(messages):
    import openai

    events = openai.OpenAI().responses.create(model="m", input=messages, max_output_tokens=TOKENS, stream=True)
    return "".join(event.delta for event in events if event.type == "response.output_text.delta")


def messages(messages):
    import anthropic

    with anthropic.Anthropic().messages.stream(model="m", messages=messages, max_tokens=TOKENS) as stream:
        return stream.get_final_text()


if __name__ == "__main__":
    try:
        print(globals()[sys.argv[1].partition("-")[2]]([{"role": "user", "content": sys.stdin.read()}]))
    except Exception as error:
        sys.exit(f"raised {type(error).__name__}: {error}")
