"""One image, drawn into a file."""

from base64 import b64decode
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from latentgate.client.api import Api, ClientError, Json

FORMATS = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp"}


def draw(api: Api, options: Json, file: Path) -> Json:
    """Returns the event that held the finished image."""
    if not (kind := FORMATS.get(file.suffix.lower())):
        raise ClientError(f"the name after -o must end in one of {', '.join(FORMATS)}")
    if not file.parent.is_dir():  # said before the work is done, not after
        raise ClientError(f"there is no folder {file.parent}")
    body = options | {"output_format": kind, "progress": True, "embed_settings": True}
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("waiting", total=None)
        for event in api.stream("/v1/images/generations", body):
            if event["type"].endswith(".progress"):
                bar.update(
                    task, description="denoising", completed=event["step"], total=event["steps"]
                )
            elif event["type"].endswith(".completed"):
                _save(b64decode(event["b64_json"]), file)
                return event
    raise ClientError("the stream ended without an image")


def _save(data: bytes, file: Path) -> None:
    try:
        file.write_bytes(data)
    except OSError as error:
        raise ClientError(f"cannot write {file}: {error.strerror}") from None
