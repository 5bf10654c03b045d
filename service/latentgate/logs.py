"""Log lines, as logfmt on standard error. None of them holds a prompt, an output or a secret."""

import json
import logging
import re
import traceback
from datetime import UTC, datetime

from latentgate_models.contract import Job

PLAIN = re.compile(r"[\w./:+-]+", re.ASCII)


def configure() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(Logfmt())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("latentgate").setLevel(logging.INFO)
    logging.getLogger("latentgate_models").setLevel(logging.INFO)
    logging.getLogger("transformers.utils.import_utils").addFilter(_not_torchvision_advice)


def _not_torchvision_advice(record: logging.LogRecord) -> bool:
    """diffusers imports image processors that never run, and transformers warns of each."""
    return "requires torchvision (not installed); falling back" not in record.getMessage()


def about(job: Job, **fields: object) -> dict[str, object]:
    """The `extra` of a line about a job. Its id is the client's `x-request-id`."""
    return {"fields": {"request_id": job.id, "model": job.model, **fields}}


class Logfmt(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "msg": record.getMessage().strip(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info and (error := record.exc_info[1]):
            fields |= _error_fields(error)
        return " ".join(f"{name}={_quoted(str(value))}" for name, value in fields.items())


def _error_fields(error: BaseException) -> dict[str, str]:
    """An exception's text can quote a prompt, so only its type and place are logged."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    frames = reversed(traceback.extract_tb(error.__traceback__))
    places = (f"{frame.filename}:{frame.lineno} {frame.name}" for frame in frames)
    return {"error": type(error).__name__, "at": " < ".join(places)}


def _quoted(value: str) -> str:
    return value if PLAIN.fullmatch(value) else json.dumps(value)
