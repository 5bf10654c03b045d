"""JSON bodies, in and out."""

import codecs
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

import msgspec
import pydantic_core
from fastapi import Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel, Field, model_validator

from latentgate.gateway.json_limits import ValueCounter, request_counter
from latentgate_models.contract import RequestError

T = TypeVar("T")
# Reporting every bad item of a long list would hold the event loop for seconds.
Items = Annotated[list[T], Field(fail_fast=True)]


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


class Unsupported(NamedTuple):
    """A field of another server that would change the result, and that we do not implement."""

    remedy: str
    neutral: Sequence[object] = (False, "", [], {})  # values that change nothing; 0 == False


def refuse(remedy: str, names: str = "", /, **neutral: Sequence[object]) -> dict[str, Unsupported]:
    """Fields in `names` pass when empty, zero or false. The others list the values that pass."""
    listed = {name: Unsupported(remedy, values) for name, values in neutral.items()}
    return dict.fromkeys(names.split(), Unsupported(remedy)) | listed


class Body(BaseModel):
    """A request's object. `null` means "not given", and unknown fields are ignored."""

    unsupported: ClassVar[Mapping[str, Unsupported]] = {}

    @model_validator(mode="before")
    @classmethod
    def _given_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        for name, (remedy, neutral) in cls.unsupported.items():
            if name in given and given[name] not in neutral:
                raise pydantic_core.PydanticCustomError("unsupported", remedy, {"field": name})
        return given


class _JsonRequest(Request):
    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            request_counter.set(counter := ValueCounter())
            chunks = []
            async for chunk in self.stream():
                counter.feed(chunk)
                chunks.append(chunk)
            self._body = b"".join(chunks)
        return self._body

    async def json(self) -> Any:
        """Stricter than Python's parser: no NaN, no half characters, at most 200 levels."""
        body = (await self.body()).removeprefix(codecs.BOM_UTF8)
        try:
            return pydantic_core.from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise RequestError(f"The body is not valid UTF-8 JSON: {error}.") from None


class JsonRoute(APIRoute):
    """Reads any body but a multipart one as JSON, since `curl -d` labels JSON as a form."""

    def get_route_handler(self) -> Callable[[Request], Any]:
        handle: Callable[[Request], Awaitable[Response]] = super().get_route_handler()

        async def as_json(request: Request) -> Response:
            scope = request.scope
            if not request.headers.get("content-type", "").lower().startswith("multipart/"):
                others = [header for header in scope["headers"] if header[0] != b"content-type"]
                scope["headers"] = [*others, (b"content-type", b"application/json")]
            response = await handle(_JsonRequest(scope, request.receive))
            request.state.release_body()  # a response may take an hour, and holds only the job
            return response

        return as_json
