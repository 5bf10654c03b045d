"""The `latentgate` command."""

import inspect
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from statistics import median
from typing import Annotated, Any, TypeVar

import typer
from pydantic import ValidationError

from latentgate import launch, logs
from latentgate.bench import WORKLOADS, Target, prose
from latentgate.client.api import Api, ClientError
from latentgate.client.chat import converse, reply
from latentgate.client.image import draw
from latentgate.client.status import show
from latentgate.client.terminal import printable
from latentgate.flags import GroupedCommand, flags_of
from latentgate.settings import GatewaySettings, ServeSettings, Settings, WorkerSettings
from latentgate_models.contract import LoadError

S = TypeVar("S", bound=Settings)

app = typer.Typer(
    help="One OpenAI-compatible server for text and image models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        flag = "".join(f"--{name}: ".replace("_", "-") for name in first["loc"][:1])
        raise SystemExit(
            f"latentgate: {flag}{first['msg'].removeprefix('Value error, ')}"
        ) from None
    except (launch.LaunchError, LoadError, ClientError) as error:
        raise SystemExit(f"latentgate: {printable(str(error))}") from None


def _command(run: Callable[[S], None], settings: type[S], summary: str) -> None:
    """Add a command with a flag for each field of `settings`."""

    def command(**flags: Any) -> None:
        logs.configure()
        with _one_line_errors():
            run(settings(**{name: value for name, value in flags.items() if value is not None}))

    flags = flags_of(settings)
    command.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    command.__annotations__ = {flag.name: flag.annotation for flag in flags}
    epilog = "Each flag is also an environment variable: --redis-url is LATENTGATE_REDIS_URL."
    app.command(run.__name__, cls=GroupedCommand, help=summary, epilog=epilog)(command)


_command(launch.serve, ServeSettings, "Run a gateway and a supervised worker for each model.")
_command(launch.gateway, GatewaySettings, "Run the HTTP half of a cluster.")
_command(launch.worker, WorkerSettings, "Run one model for a cluster.")


Url = Annotated[str, typer.Option(envvar="LATENTGATE_URL", help="The server.")]
Key = Annotated[str, typer.Option(envvar="LATENTGATE_API_KEY", help="The server's key.")]
Model = Annotated[str | None, typer.Option(help="May be left out if only one model fits.")]
Seed = Annotated[int | None, typer.Option(help="The same seed gives the same result.")]
LOCAL = "http://127.0.0.1:8000"


@app.command()
def chat(
    prompt: Annotated[list[str] | None, typer.Argument(help="Ask this and leave.")] = None,
    model: Model = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest reply.")] = None,
    seed: Seed = None,
    url: Url = LOCAL,
    api_key: Key = "",
) -> None:
    """Talk to a text model. With no prompt, piped input is the prompt."""
    options = {"model": model, "temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    messages = [{"role": "system", "content": system}] if system else []
    with _one_line_errors():
        api = Api(url, api_key)
        if prompt or not sys.stdin.isatty():
            text = " ".join(
                prompt or [TextIOWrapper(sys.stdin.buffer, "utf-8-sig", "replace").read()]
            )
            if not text.strip():
                raise ClientError("the prompt is empty")
            reply(api, [*messages, {"role": "user", "content": text.strip()}], options)
        else:
            converse(api, messages, options)


@app.command()
def image(
    prompt: Annotated[list[str], typer.Argument(help="What to draw.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A .png, .jpg or .webp file.")],
    model: Model = None,
    size: Annotated[str | None, typer.Option(help="WIDTHxHEIGHT.")] = None,
    steps: Annotated[int | None, typer.Option(help="Denoising steps.")] = None,
    guidance: Annotated[float | None, typer.Option(help="The guidance scale.")] = None,
    sampler: Annotated[str | None, typer.Option(help="Such as euler or dpmpp_2m.")] = None,
    negative_prompt: Annotated[str | None, typer.Option(help="What to steer away from.")] = None,
    seed: Seed = None,
    url: Url = LOCAL,
    api_key: Key = "",
) -> None:
    """Draw an image into a file. Settings that are left out follow the checkpoint."""
    options = {
        "prompt": " ".join(prompt),
        "model": model,
        "size": size,
        "num_inference_steps": steps,
        "guidance_scale": guidance,
        "sampler": sampler,
        "negative_prompt": negative_prompt,
        "seed": seed,
    }
    with _one_line_errors():
        drawn = draw(Api(url, api_key), options, output)
    typer.echo(printable(f"{output}: {drawn['size']}, seed {drawn['seed']}"))


@app.command()
def status(url: Url = LOCAL, api_key: Key = "") -> None:
    """Show a server's models, queues and workers."""
    with _one_line_errors():
        show(Api(url, api_key))


@app.command()
def bench(
    urls: Annotated[list[str], typer.Argument(help="Servers to time, in turn.")],
    model: Annotated[str | None, typer.Option(help="By default, each one's first.")] = None,
    workload: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(WORKLOADS)}.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="The median is reported.")] = 3,
    extra: Annotated[str, typer.Option(help="JSON fields to add to every request.")] = "{}",
    api_key: Key = "none",
) -> None:
    """Time any OpenAI-compatible servers on the same prompts."""
    if unknown := set(workload or []) - WORKLOADS.keys():
        raise typer.BadParameter(f"{min(unknown)} is not one of {', '.join(WORKLOADS)}")
    try:
        targets = [Target(url, model, api_key, json.loads(extra)) for url in urls]
        for target in targets:
            target.chat("Warm up.", 8)
        for name in workload or WORKLOADS:
            texts = [prose() for _ in targets]
            figures = [
                [
                    each.measure(WORKLOADS[name], text)
                    for each, text in zip(targets, texts, strict=True)
                ]
                for _ in range(rounds)
            ]
            for url, own in zip(urls, zip(*figures, strict=True), strict=True):
                spread = f"({min(own):.2f} to {max(own):.2f})"
                typer.echo(f"{name:8} {median(own):8.2f} {WORKLOADS[name].unit} {spread}  {url}")
    except (OSError, ValueError) as error:
        raise SystemExit(f"latentgate: {error}") from None


@app.command()
def train_demo(
    out: Annotated[Path, typer.Option(help="Where the checkpoint goes.")] = Path("runs/demo"),
    work: Annotated[Path, typer.Option(help="Saved state, to resume from.")] = Path("runs/state"),
    data: Annotated[Path, typer.Option(help="Fashion-MNIST's files.", exists=True)] = Path(
        "/usr/share/datasets/fashion-mnist"
    ),
) -> None:
    """Train the `demo` checkpoint from nothing."""
    from latentgate_models.training import recipe

    logs.configure()
    recipe.train_demo(out, work, data)
