"""How each feature's time grows with its input: `python -m benchmarks.scaling [PART]...`.

The networks are tiny and random, so the time is the service's own. Work that is linear in its size
grows at most tenfold from the usual size to ten times that.
"""

import secrets
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial, wraps
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from playwright.sync_api import sync_playwright
from sentence_transformers.base.modules import Dense

from benchmarks.image_features import photograph
from benchmarks.image_lora import save_adapter
from benchmarks.running import ask, peak_mb, run_parts, serve, timed
from latentgate.bench import prose
from latentgate_models.contract import Done
from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.text.limits import Limits
from latentgate_models.text.load import load_text_engine
from tests.image import checkpoints as pipelines
from tests.image.test_pipelines import auraflow
from tests.loader.gguf_files import Type, convert
from tests.loader.quantized import LAYOUTS, quantize
from tests.parrot import save_tokenizer
from tests.pooling.test_engine import save_embedder, save_network
from tests.processes import Cluster, Server
from tests.text import test_formats as formats
from tests.text.checkpoints import job, random_tokens, run, save_random
from tests.text.families import DEEPSEEK, PAGED, SPARSE
from tests.text.replies import Model
from tests.vision.checkpoints import data_url, noise, png, save_family

Json = dict[str, Any]
Work = Callable[[], object]

HEADER = "| Feature | Sizes | Small, ms | Usual, ms | Ten times, ms | Growth | Peak memory, +MB |"
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
INTERFACES = "whole", "stream", "background"
LONG = {"max_position_embeddings": 1 << 17}
KEYS = [f"key-{i}" for i in range(100)]
REPEATING = {
    "logit_bias": {"260": 100},
    "temperature": 0,
}  # the network then writes " the" for ever
STRING = {"type": "string"}
WORDS = list(islice(prose(), 10_000))


class Feature(NamedTuple):
    name: str
    small: int
    usual: int
    at: Callable[[int], Work]  # gives the work of that size; only the work is timed


def fastest(work: Work) -> float:
    """Of three runs, or of as many as begin within 0.2 s."""
    times: list[float] = []
    while len(times) < 3 and sum(times) < 0.2:
        times.append(timed(work)[1])
    return min(times)


def reset_peaks() -> dict[int, int]:
    """The memory of this process and of those that it started."""
    sizes, own = {}, psutil.Process()
    for process in own, *own.children(recursive=True):
        with suppress(OSError, IndexError):  # it has ended
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")
            sizes[process.pid] = peak_mb(process.pid)
    return sizes


def part(features: Callable[[Cluster], Iterator[Feature]]) -> Callable[[Cluster], None]:
    @wraps(features)
    def measure(cluster: Cluster) -> None:
        for name, *sizes, at in features(cluster):
            sizes.append(10 * sizes[1])
            works = list(map(at, sizes))
            works[0]()  # to warm up
            times = list(map(fastest, works[:2]))
            before = reset_peaks()
            times.append(fastest(works[2]))
            memory = sum(peak_mb(pid) - size for pid, size in before.items())
            cells = [name, " / ".join(map(str, sizes)), *(f"{t * 1e3:.1f}" for t in times)]
            print("|", " | ".join([*cells, f"{times[2] / times[1]:.1f}x", str(memory)]), "|")

    return measure


def words(count: int) -> str:
    return " ".join(islice(cycle(WORDS), count))


def names(count: int) -> list[str]:
    """Unlike from their first letters on."""
    return [f"{word}_{i}" for i, word in enumerate(islice(filter(str.isalpha, WORDS), count))]


def template(name: str) -> Path:
    return formats.FOLDER / f"{name}.jinja"


def text_model(cluster: Cluster) -> tuple[object, ...]:
    """Its flags. With its short window, the network's own time is linear in the context."""
    folder = cluster.folder / "text"
    options = {"vocab_size": 49156, "num_hidden_layers": 1, "sliding_window": 32}
    save_random(folder, "mistral", **options | LONG)
    save_tokenizer(folder, "qwen")
    return "--model", folder, "--chat-template", template("qwen3_5_think")


def request(server: Server, path: str, interface: str, body: Json) -> Work:
    def send() -> None:
        fresh = body | {"cache_salt": secrets.token_hex()}
        if (path, interface) == (PATHS["responses"], "background"):
            name = server.http.post(path, json=fresh | {interface: True}).json()["id"]
            assert "response.failed" not in server.http.get(f"{path}/{name}?stream=true").text
        else:
            ask(server, path, interface, fresh)

    return send


def together(works: list[Work]) -> Work:
    def run_all() -> None:
        with ThreadPoolExecutor(len(works)) as pool:
            list(pool.map(lambda work: work(), works))

    return run_all


def chat_body(
    api: str, turns: int = 1, tools: int = 0, tokens: int = 1, effort: str = "none"
) -> Json:
    """The same conversation in each API's words. With tools, the reply is a call."""
    roles = ["user", "assistant"] * turns
    messages = [{"role": role, "content": words(20)} for role in roles[: turns - 1] + roles[:1]]
    schema = {"type": "object", "properties": {"text": STRING}, "required": ["text"]}
    listed = [{"name": name, "description": words(20)} for name in names(tools)]
    if api == "messages":
        body = {"messages": messages, "max_tokens": tokens, "tool_choice": {"type": "auto"}}
        body["thinking"] = {"type": "disabled" if effort == "none" else "enabled"}
        body["tools"] = [tool | {"input_schema": schema} for tool in listed]
    elif api == "responses":
        body = {"input": messages, "max_output_tokens": tokens, "reasoning": {"effort": effort}}
        body["tools"] = [tool | {"parameters": schema} for tool in listed]
    else:
        body = {"messages": messages, "max_tokens": tokens, "reasoning_effort": effort}
        body["tools"] = [{"function": tool | {"parameters": schema}} for tool in listed]
    required = {"type": "any"} if api == "messages" else "required"
    return body | REPEATING | ({"tool_choice": required} if tools else {})


@part
def apis(cluster: Cluster) -> Iterator[Feature]:
    server = cluster.serve(*text_model(cluster), "--redis-url", cluster.redis().url)

    def chat(api: str, path: str, interface: str, field: str, size: int, **fixed: Any) -> Work:
        return request(server, path, interface, chat_body(api, **{field: size}, **fixed))

    def complete(interface: str, prompt: int = 1, tokens: int = 1) -> Work:
        body = REPEATING | {"prompt": words(prompt), "max_tokens": tokens}
        return request(server, "/v1/completions", interface, body)

    def chain(length: int) -> Work:
        """One more turn, after so many."""
        body = chat_body("responses", tokens=20)
        for _ in range(length):
            reply = server.http.post(PATHS["responses"], json=body).raise_for_status()
            body["previous_response_id"] = reply.json()["id"]
        return partial(ask, server, PATHS["responses"], "whole", body)

    for (api, path), way in product(PATHS.items(), INTERFACES):
        by, name = partial(partial, chat, api, path, way), f"{api}, {way}"
        yield Feature(f"{name}: messages", 1, 100, by("turns"))
        yield Feature(f"{name}: tools", 1, 12, by("tools"))
        yield Feature(f"{name}: output tokens", 1, 200, by("tokens"))
        if way != "background":
            yield Feature(f"{name}: reasoning tokens", 1, 200, by("tokens", effort="high"))
            yield Feature(f"{name}: a call's tokens", 20, 200, by("tokens", tools=1))
    for way in INTERFACES:
        name = f"completions, {way}"
        yield Feature(f"{name}: prompt words", 1, 2000, partial(complete, way))
        yield Feature(f"{name}: output tokens", 1, 200, partial(complete, way, 1))
    for api, ending in ("messages", "count_tokens"), ("responses", "input_tokens"):
        by = partial(partial, chat, api, f"{PATHS[api]}/{ending}", "whole")
        yield Feature(f"{api}, {ending}: messages", 1, 100, by("turns"))
        yield Feature(f"{api}, {ending}: tools", 1, 12, by("tools"))
    yield Feature("responses: earlier ones in a chain", 1, 10, chain)


@part
def fields(cluster: Cluster) -> Iterator[Feature]:
    """Through the in-memory transport. A reply has 64 tokens, unless they are what grows."""
    keys = [word for key in KEYS for word in ("--api-key", key)]
    server = cluster.serve(*text_model(cluster), *keys, key=KEYS[0])
    path, usual = "/v1/completions", REPEATING | {"prompt": "Go.", "max_tokens": 64}

    def by(changes: Callable[[int], Json]) -> Callable[[int], Work]:
        return lambda size: request(server, path, "whole", usual | changes(size))

    def held(tokens: int = 64, **form: object) -> Json:
        return {"structured_outputs": form, "max_tokens": tokens}

    def rules(count: int) -> str:
        options = [f'r{i} ::= "{name}" [ a-z]*' for i, name in enumerate(names(count))]
        return "\n".join([f"root ::= {' | '.join(f'r{i}' for i in range(count))}", *options])

    def post(key: str, body: Json) -> Any:
        headers = {"authorization": f"Bearer {key}"}
        return server.http.post(path, json=body, headers=headers).raise_for_status()

    for name, small, size, changes in (
        ("stop: strings", 1, 6, lambda n: {"stop": [f"{each}." for each in names(n)]}),
        ("stop: words that nearly match", 1, 24, lambda n: {"stop": " the" * n + "."}),
        ("stop: output tokens", 1, 200, lambda n: {"stop": " the the.", "max_tokens": n}),
        ("logit_bias: tokens", 1, 1000, lambda n: {"logit_bias": dict.fromkeys(range(9, n), 1)}),
        ("penalties: output tokens", 1, 200, lambda n: {"frequency_penalty": 2, "max_tokens": n}),
        ("prompt_logprobs: words", 1, 300, lambda n: {"prompt_logprobs": 5, "prompt": words(n)}),
        ("n: choices", 1, 12, lambda n: {"n": n}),
        ("structured choice: options", 2, 200, lambda n: held(choice=names(n))),
        ("structured regex: options", 2, 200, lambda n: held(regex="|".join(names(n)))),
        ("structured regex: output tokens", 1, 200, lambda n: held(n, regex="( [a-z]+)+")),
        ("structured grammar: rules", 2, 50, lambda n: held(grammar=rules(n))),
        ("structured grammar: output tokens", 1, 200, lambda n: held(n, grammar=rules(2))),
    ):
        yield Feature(name, small, size, by(changes))
    yield Feature(
        "keys at once", 1, 10, lambda n: together([partial(post, k, usual) for k in KEYS[:n]])
    )


@part
def parsing(cluster: Cluster) -> Iterator[Feature]:
    """A call as a real template writes it, token by token through the grammar and the parser."""
    shapes = {
        "lines of a string": (STRING, lambda n: 'print("a")\n' * n),
        "items of an array": ({"type": "array"}, lambda n: [{"a": "b\n"}] * n),
        "keys of an object": ({"type": "object"}, lambda n: dict.fromkeys(names(n), 1)),
        "items of an untyped value": ({}, lambda n: [{"a": "b\n"}] * n),
    }

    def call(model: Model, schema: Json, value: Callable[[int], object], size: int) -> Work:
        tools, calls = [formats.tool("write", value=schema)], [("write", {"value": value(size)})]
        _, text, variables = formats.own_calls(model, calls, tools)

        def say() -> None:
            assert model.say(text, tools=tools, variables=variables).calls == calls

        return say

    for name in "qwen3", "qwen3_coder", "gemma4":
        model = Model(cluster.folder / name, template(name).read_text())
        for shape, (schema, value) in shapes.items():
            yield Feature(f"a {name} call: {shape}", 1, 100, partial(call, model, schema, value))


@part
def pooling(cluster: Cluster) -> Iterator[Feature]:
    embedder, ranker = cluster.folder / "embedder", cluster.folder / "ranker"
    save_embedder(embedder, "bert", "mean", Dense(48, 1024))
    save_network(ranker, "AutoModelForSequenceClassification", "bert", num_labels=1)
    server = serve(cluster, "--model", ranker, model=embedder)

    def embed(form: str, count: int = 32, length: int = 38) -> Work:
        texts = [words(length)[:length]] * count
        body = {"input": texts, "encoding_format": form, "truncate": True}
        return partial(ask, server, "/v1/embeddings", "whole", body)

    def rank(count: int = 32, length: int = 19, query: int = 19) -> Work:
        body = {"query": words(query)[:query], "documents": [words(length)[:length]] * count}
        return partial(ask, server, "/v1/rerank", "whole", body | {"truncate": True})

    for form in "float", "base64":
        yield Feature(f"embeddings as {form}: inputs", 1, 200, partial(embed, form))
    yield Feature("embeddings: tokens of 32 inputs", 2, 38, partial(embed, "base64", 32))
    yield Feature("embeddings: bytes, truncated", 400, 2000, partial(embed, "base64", 32))
    yield Feature("rerank: documents", 1, 200, rank)
    yield Feature("rerank: tokens of 32 documents", 2, 38, partial(rank, 32))
    yield Feature("rerank: bytes of a query, truncated", 400, 2000, partial(rank, 32, 19))


@part
def vision(cluster: Cluster) -> Iterator[Feature]:
    save_family(cluster.folder / "seeing", "gemma3", **LONG)
    server = serve(cluster, model=cluster.folder / "seeing")

    def show(files: list[bytes]) -> Work:
        parts = [{"type": "image_url", "image_url": {"url": data_url(file)}} for file in files]
        body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}
        return request(server, PATHS["chat"], "whole", body)

    yield Feature("images in a chat", 1, 6, lambda n: show([png(noise(i)) for i in range(n)]))
    yield Feature("an image in a chat: kilopixels", 10, 1200, lambda n: show([photo(n)]))


def photo(kilopixels: int) -> bytes:
    height = round((750 * kilopixels) ** 0.5)
    return photograph(height * 4 // 3, height)


@part
def contexts(cluster: Cluster) -> Iterator[Feature]:
    """Straight to the engine. Only the last two have full attention, whose prefill is quadratic.
    The last has no prefix cache, so it reads its whole context again."""
    sliding, ops = {"layer_types": ["sliding_attention"] * 3}, CpuOps(quantize="auto")
    models = {
        "qwen3_5_text": PAGED["qwen3_5_text"] | {"layer_types": ["linear_attention"] * 3},
        "granitemoehybrid": PAGED["granitemoehybrid"] | {"layer_types": ["mamba"] * 3},
        "gpt_oss": PAGED["gpt_oss"] | sliding,
        "mixtral": {"sliding_window": 21},
        "deepseek_v3": DEEPSEEK,
        "deepseek_v32": SPARSE,
    }

    def generate(engine: Any, prompt: list[int], tokens: int, cached: bool) -> None:
        salt = "" if cached else secrets.token_hex()
        [log] = run(engine, job("", prompt, tokens, cache_salt=salt))
        assert isinstance(log[-1], Done), log[-1]

    def work(engine: Any, tokens: int, cached: bool, length: int) -> Work:
        own = partial(generate, engine, random_tokens(length), tokens, cached)
        if cached:
            own()
        return own

    for family, options in models.items():
        save_random(folder := cluster.folder / family, family, **options | LONG)
        engine = load_text_engine(folder, ops, Limits(context_length=1 << 14))
        usual = 100 if family.startswith("deepseek") else 1000
        yield Feature(f"{family}: prompt tokens", 16, usual, partial(work, engine, 1, False))
        name = f"{family}: context of 32 new tokens"
        yield Feature(name, 16, usual, partial(work, engine, 32, True))


@part
def loading(cluster: Cluster) -> Iterator[Feature]:
    """Straight to the loader. A layer has 0.6 million weights, and an expert 0.4 million."""
    ops = CpuOps(quantize="auto")

    def load(form: str, family: str, field: str, size: int) -> Work:
        path = cluster.folder / secrets.token_hex(4) / "model"
        sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
        save_random(path, family, **sizes | {field: size})
        if form in LAYOUTS:
            quantize(path, LAYOUTS[form])
        else:
            path, _ = convert(path, Type[form])
        return partial(load_text_engine, path, ops, Limits(cache_bytes=16 << 20))

    for form in "Q4_0", "awq", "gptq desc_act", "fp8 by block", "compressed nvfp4":
        at = partial(load, form, "llama", "num_hidden_layers")
        yield Feature(f"loading {form}: layers", 1, 3, at)
    for form in "Q4_0", "awq":
        at = partial(load, form, "mixtral", "num_local_experts")
        yield Feature(f"loading {form}: experts", 2, 6, at)
    yield Feature(
        "loading Q4_0: vocabulary", 261, 10_000, partial(load, "Q4_0", "llama", "vocab_size")
    )


@part
def images(cluster: Cluster) -> Iterator[Feature]:
    """FLUX.2 klein is batched, and AuraFlow runs in its own pipeline. Two steps of 32 px."""
    klein, aura = str(cluster.folder / "klein"), str(cluster.folder / "auraflow")
    network, flags = pipelines.save("klein", klein).transformer, ["--model", aura]
    pipelines.save(auraflow, aura)
    ranks = {f"a{i}": 16 for i in range(20)} | {f"r{rank}": rank for rank in (1, 16, 160)}
    for name, rank in ranks.items():
        file = save_adapter(cluster.folder / f"{name}.safetensors", network, "blocks.", rank)
        flags += ["--lora", f"{name}={file}={klein}"]
    server = serve(cluster, *flags, model=klein)

    def draw(model: str, path: str = "generations", **changes: Any) -> Work:
        body = {"model": model, "prompt": "a cab", "size": "32x32", "steps": 2} | changes
        return partial(ask, server, f"/v1/images/{path}", "whole", body)

    def edit(files: list[bytes]) -> Work:
        return draw(klein, "edits", image=list(map(data_url, files)))

    def stacked(count: int) -> Work:
        return together([draw(klein, lora=[f"a{i}", "r1"]) for i in range(count)])

    yield Feature("LoRA: rank", 1, 16, lambda n: draw(klein, lora=f"r{n}"))
    yield Feature("LoRA: requests at once, each with its own pair", 1, 2, stacked)
    yield Feature("an edit: references", 1, 1, lambda n: edit([photo(2)] * n))
    yield Feature("an edit: kilopixels of the reference", 1, 2, lambda n: edit([photo(n)]))
    yield Feature("a pipeline: steps", 1, 10, lambda n: draw(aura, steps=n))
    yield Feature("a pipeline: images", 1, 1, lambda n: draw(aura, n=n))
    yield Feature("a pipeline: requests at once", 1, 4, lambda n: together([draw(aura)] * n))


@part
def playground(cluster: Cluster) -> Iterator[Feature]:
    """In Chromium. The network never leaves its reasoning, and `counter` has none."""
    url = cluster.redis().url
    cluster.worker(url, *text_model(cluster)[1:], "--served-model-name", "thinker")
    cluster.worker(url, "counter", module="tests.scripted", env={"PACE": "0"})
    gateway = cluster.gateway(url)

    def chat(model: str, tokens: int) -> None:
        page.get_by_label("Chat model").select_option(model)
        page.locator("#chat [name=max_tokens]").fill(str(tokens))
        page.get_by_label("Message").fill("Go.")
        page.keyboard.press("Enter")
        page.locator("article[aria-busy=false]").wait_for(timeout=120_000)
        page.locator("#chat [name=clear]").click()

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(gateway.url)
        for model, kind in ("counter", "output"), ("thinker", "reasoning"):
            gateway.wait_for_workers(model)
            yield Feature(f"playground: {kind} tokens", 1, 200, partial(partial, chat, model))


if __name__ == "__main__":
    print(HEADER, "|---|---|--:|--:|--:|--:|--:|", sep="\n")
    run_parts(apis, fields, parsing, pooling, vision, contexts, loading, images, playground)
