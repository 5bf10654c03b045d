"""Times streamed chat on any OpenAI-compatible server."""

import json
import re
import secrets
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http.client import HTTPResponse
from itertools import cycle, islice, pairwise
from pydoc_data.topics import topics
from time import perf_counter
from typing import Any, NamedTuple
from urllib.request import Request, urlopen

import msgspec


class Workload(NamedTuple):
    at_once: int
    requests: int
    words: int  # of each prompt's own
    tokens: int  # to generate
    shared_words: int = 0  # that all its prompts start with
    task: str = ""
    unit: str = "tokens/s"

    def prompts(self, words: Iterator[str]) -> list[str]:
        def passage(length: int) -> str:
            # The number keeps a server from answering out of an earlier run's cache.
            return f"{secrets.randbelow(9000) + 1000}. " + " ".join(islice(words, length))

        shared = passage(self.shared_words) + "\n\n" if self.shared_words else ""
        return [shared + self.task + passage(self.words) for _ in range(self.requests)]


FIRST_TOKEN = "s to first token"
WORKLOADS = {
    "single": Workload(1, 3, 30, 128),
    "batch": Workload(16, 32, 100, 64),
    "prefix": Workload(8, 16, 30, 32, shared_words=900),
    "long": Workload(1, 2, 1900, 16, unit=FIRST_TOKEN),
    "rewrite": Workload(1, 3, 120, 128, task="Rewrite this passage, fixing only its spelling:\n\n"),
}


class Timing(NamedTuple):
    tokens: int
    first_token: float
    longest_pause: float


def prose() -> Iterator[str]:
    """Words of natural prose: the running text of Python's own reference manual, said once."""
    paragraphs = dict.fromkeys(p for text in topics.values() for p in text.split("\n\n"))
    plain = (p for p in paragraphs if len(p) > 200 and not re.search(r'\n |[|=>*]|"\w+\(', p))
    return cycle(" ".join(plain).split())


@dataclass
class Target:
    url: str
    model: str | None = None
    api_key: str = "none"
    extra: dict[str, Any] = field(default_factory=dict)  # further fields for every request

    def __post_init__(self) -> None:
        self.url = self.url.rstrip("/").removesuffix("/v1")
        if not self.model:
            listed = json.load(self._open("models"))["data"]
            self.model = next(each["id"] for each in listed if each.get("kind") in ("text", None))

    def measure(self, workload: Workload, words: Iterator[str]) -> float:
        prompts = workload.prompts(words)
        start = perf_counter()
        with ThreadPoolExecutor(workload.at_once) as pool:
            timings = list(pool.map(lambda prompt: self.chat(prompt, workload.tokens), prompts))
        if workload.unit == FIRST_TOKEN:
            return sum(timing.first_token for timing in timings) / len(timings)
        return sum(timing.tokens for timing in timings) / (perf_counter() - start)

    def chat(self, prompt: str, tokens: int) -> Timing:
        body = {
            "model": self.model,
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": tokens,
            "temperature": 0.7,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        body = {name: value for name, value in (body | self.extra).items() if value is not None}
        start, arrivals, count = perf_counter(), [], 0
        with self._open("chat/completions", body) as response:
            for arrived, chunk in _chunks(response):
                if "error" in chunk:
                    raise OSError(f"the server reported {chunk['error']}")
                for choice in chunk["choices"]:
                    choice["delta"].pop("role", None)
                    if any(choice["delta"].values()):
                        arrivals.append(arrived)
                if usage := chunk.get("usage"):
                    count = usage["completion_tokens"]
        arrivals = arrivals or [perf_counter()]
        pause = max((later - earlier for earlier, later in pairwise(arrivals)), default=0)
        return Timing(count or len(arrivals), arrivals[0] - start, pause)

    def _open(self, path: str, body: object = None) -> Any:
        headers = {"content-type": "application/json", "authorization": f"Bearer {self.api_key}"}
        data = None if body is None else json.dumps(body).encode()
        return urlopen(Request(f"{self.url}/v1/{path}", data, headers), timeout=600)


def _chunks(response: HTTPResponse) -> Iterator[tuple[float, Any]]:
    """Each with its time of arrival. Reading line by line would be slower than a GPU."""
    rest = b""
    while data := response.read1():
        *lines, rest = (rest + data).split(b"\n")
        arrived = perf_counter()
        for line in lines:
            if line.startswith(b"data: {"):
                yield arrived, msgspec.json.decode(line[6:])
