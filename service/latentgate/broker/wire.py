"""Values as the transport stores them: JSON text."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct, structs

from latentgate_models.contract import Event, Failed, Job, ModelInfo
from latentgate_models.contract.value import Value

T = TypeVar("T")

UNREADABLE = Failed(500, "A process cannot read this job. Is it of an older release?")


class Heartbeat(Value):
    """What a worker says of itself each time that it renews its leases."""

    worker: str
    model: str
    model_info: ModelInfo = msgspec.field(name="card")
    running: int
    fingerprint: str = ""  # workers with the same one can run the same jobs


def encode(value: Value) -> str:
    return msgspec.json.encode(value).decode()


JOB = msgspec.json.Decoder(Job)
decode_job = JOB.decode
decode_event = msgspec.json.Decoder(Event).decode


def decode_heartbeats(texts: Iterable[str]) -> Iterator[Heartbeat]:
    """Skips the workers of a later release that serve a kind of model unknown to this one."""
    for text in texts:
        with suppress(msgspec.DecodeError):
            yield msgspec.json.decode(text, type=Heartbeat)


def decode_exactly(decoder: "msgspec.json.Decoder[T]", text: str) -> T:
    """Raises `DecodeError` for a field, at any depth, that this release would otherwise drop."""
    value = decoder.decode(text)
    _refuse_unknown_fields(value, Raw(text), "$")
    return value


def _refuse_unknown_fields(value: object, raw: Raw, path: str) -> None:
    if isinstance(value, Struct):
        known = dict(zip(value.__struct_encode_fields__, structs.astuple(value), strict=True))
        for name, item in msgspec.json.decode(raw, type=dict[str, Raw]).items():
            if name not in known and name != value.__struct_config__.tag_field:
                raise msgspec.ValidationError(f"Unknown field `{path}.{name}`")
            _refuse_unknown_fields(known.get(name), item, f"{path}.{name}")
    elif isinstance(value, list | tuple) and any(isinstance(item, Struct) for item in value):
        for each, item in zip(value, msgspec.json.decode(raw, type=list[Raw]), strict=True):
            _refuse_unknown_fields(each, item, f"{path}[]")
