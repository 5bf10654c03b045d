"""A conversation in the terminal. Replies go to standard output, and all else to standard error."""

import sys
from time import monotonic

from rich.console import Console

from latentgate.client.api import Api, ClientError, Json
from latentgate.client.terminal import printable

notes = Console(stderr=True, style="dim", markup=False, highlight=False, emoji=False)


def converse(api: Api, messages: list[Json], options: Json) -> None:
    import readline  # noqa: F401  # gives `input` editing and history

    notes.print("Ctrl-C stops a reply, and Ctrl-D leaves.")
    while True:
        try:
            line = input("\n> ").strip()
        except EOFError:
            return print()
        if not line:
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            messages = [*asked, {"role": "assistant", "content": reply(api, asked, options)}]
        except KeyboardInterrupt:
            notes.print("\nStopped. That turn is forgotten.")
        except ClientError as error:
            if not any(message["role"] == "assistant" for message in messages):
                raise
            notes.print(printable(str(error)), style="red")  # the conversation is worth keeping


def reply(api: Api, messages: list[Json], options: Json) -> str:
    """Prints the next turn as it arrives, and returns it."""
    body = options | {"messages": messages, "stream_options": {"include_usage": True}}
    pieces, tokens, began = [], 0, monotonic()
    for chunk in api.stream("/v1/chat/completions", body):
        for choice in chunk["choices"]:
            if thought := choice["delta"].get("reasoning_content"):
                notes.out(printable(thought), end="")
            pieces.append(text := choice["delta"].get("content") or "")
            print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
        if usage := chunk.get("usage"):
            tokens = usage["completion_tokens"]
    print(flush=True)
    seconds = monotonic() - began
    if notes.is_terminal:
        notes.print(f"{tokens} tokens in {seconds:.1f} s, {tokens / seconds:.0f} tokens/s")
    return "".join(pieces)
