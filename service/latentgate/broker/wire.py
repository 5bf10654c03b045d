"""Values as the transport stores them: JSON text."""

import msgspec

from latentgate_models.contract import Event, Failed, Job, ModelInfo
from latentgate_models.contract.value import Value

UNREADABLE = Failed(500, "A process cannot read this job. Is it of an older release?")


class Heartbeat(Value):
    """What a worker says of itself each time that it renews its leases."""

    worker: str
    model: str
    model_info: ModelInfo = msgspec.field(name="card")
    running: int


def encode(value: Value) -> str:
    return msgspec.json.encode(value).decode()


decode_job = msgspec.json.Decoder(Job).decode
decode_event = msgspec.json.Decoder(Event).decode
decode_heartbeat = msgspec.json.Decoder(Heartbeat).decode
