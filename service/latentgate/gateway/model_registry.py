"""The models that this gateway knows: those it was told of, and those whose workers it has seen."""

from contextlib import suppress
from dataclasses import dataclass

from latentgate.broker.gateway_client import GatewayClient
from latentgate_models.contract import ModelInfo, RequestError


@dataclass(frozen=True)
class ServedModel:
    name: str
    queue: str  # an adapter's jobs go to its base model's workers
    model_info: ModelInfo | None = None  # unknown until a worker is seen


class ModelRegistry:
    def __init__(self, broker: GatewayClient, models: list[str]) -> None:
        self._broker = broker
        self._served = {model: ServedModel(model, model) for model in models}

    def served_models(self) -> dict[str, ServedModel]:
        """A model stays listed when its workers are gone, so that its jobs wait for them."""
        workers = self._broker.workers
        live = {worker.model for worker in workers}
        self._served = {
            name: each
            for name, each in self._served.items()
            if name == each.queue or each.queue not in live  # live workers say which adapters exist
        }
        # Jobs find the workers that can run them, so the longest context counts.
        for worker in sorted(workers, key=lambda each: each.model_info.context_length or 0):
            for name in (worker.model, *worker.model_info.adapters):
                self._served[name] = ServedModel(name, worker.model, worker.model_info)
        return self._served

    def image_refusal(self, served: ServedModel) -> str:
        """Why it takes no images. If any of its workers does, the others pass such jobs on."""
        workers = [each for each in self._broker.workers if each.model == served.queue]
        known = [each.model_info for each in workers] or filter(None, [served.model_info])
        return min((each.image_refusal for each in known), default="")

    async def find(self, name: str | None, kind: str | None = None) -> ServedModel:
        """The model of that name or, with no name, the only model of that kind."""
        with suppress(RequestError):
            return self._find(name, kind)
        await self._broker.refresh_workers()  # its worker may have only just come
        return self._find(name, kind)

    def _find(self, name: str | None, kind: str | None) -> ServedModel:
        known = self.served_models()
        if not name:
            fitting = [
                each for each in known.values() if each.model_info and each.model_info.kind == kind
            ]
            if len(bases := {each.queue for each in fitting}) != 1:
                raise RequestError(f"Set `model` to one of {list(known)}.", "model")
            name = bases.pop()
        pinned = [each for each in known if each.partition("@")[0] == name]
        if name not in known and len(pinned) == 1:  # clients need not know the revision
            name = pinned[0]
        if name not in known:
            message = f"There is no model {name[:200]!r}. This server has {list(known)}."
            raise RequestError(message, "model", "model_not_found", 404)
        model_info = known[name].model_info
        if kind and model_info and model_info.kind != kind:
            message = f"This endpoint is for {kind} models, and {name!r} is for {model_info.kind}."
            raise RequestError(message, "model")
        return known[name]
