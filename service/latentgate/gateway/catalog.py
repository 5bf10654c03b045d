"""The models that this gateway knows: those it was told of, and those whose workers it has seen."""

from contextlib import suppress
from dataclasses import dataclass

from latentgate.broker.dispatcher import Dispatcher
from latentgate_models.contract import ModelInfo, RequestError


@dataclass(frozen=True)
class Listing:
    name: str
    queue: str  # an adapter's jobs go to its base model's workers
    card: ModelInfo | None = None  # unknown until a worker is seen


class Catalog:
    def __init__(self, dispatcher: Dispatcher, models: list[str]) -> None:
        self._dispatcher = dispatcher
        self._listings = {model: Listing(model, model) for model in models}

    def listings(self) -> dict[str, Listing]:
        """A model stays listed when its workers are gone, so that its jobs wait for them."""
        workers = self._dispatcher.workers
        live = {worker.model for worker in workers}
        self._listings = {
            name: each
            for name, each in self._listings.items()
            if name == each.queue or each.queue not in live  # live workers say which adapters exist
        }
        for worker in workers:
            for name in (worker.model, *worker.card.adapters):
                self._listings[name] = Listing(name, worker.model, worker.card)
        return self._listings

    async def find(self, name: str | None, kind: str | None = None) -> Listing:
        """The model of that name or, with no name, the only model of that kind."""
        with suppress(RequestError):
            return self._find(name, kind)
        await self._dispatcher.refresh_workers()  # its worker may have only just come
        return self._find(name, kind)

    def _find(self, name: str | None, kind: str | None) -> Listing:
        known = self.listings()
        if not name:
            fitting = [each for each in known.values() if each.card and each.card.kind == kind]
            if len(bases := {each.queue for each in fitting}) != 1:
                raise RequestError(f"Set `model` to one of {list(known)}.", "model")
            name = bases.pop()
        pinned = [each for each in known if each.partition("@")[0] == name]
        if name not in known and len(pinned) == 1:  # clients need not know the revision
            name = pinned[0]
        if name not in known:
            message = f"There is no model {name[:200]!r}. This server has {list(known)}."
            raise RequestError(message, "model", "model_not_found", 404)
        card = known[name].card
        if kind and card and card.kind != kind:
            message = f"This endpoint is for {kind} models, and {name!r} is for {card.kind}."
            raise RequestError(message, "model")
        return known[name]
