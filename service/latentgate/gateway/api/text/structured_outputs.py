"""What a reply must match: OpenAI's `response_format`, and vLLM's `structured_outputs`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from latentgate.gateway.api.text import unsupported as unsupported_fields
from latentgate.gateway.api.text.messages import MAX_SCHEMA_BYTES, Schema
from latentgate.gateway.json import Body, Items
from latentgate.gateway.json_limits import parse_embedded
from latentgate_models.contract import RequestError
from latentgate_models.contract.text import Grammar, Json

ANY_OBJECT: Json = {"type": "object"}


class NamedSchema(Body):
    unsupported = unsupported_fields.NAMED_SCHEMA

    schema_: Schema | None = Field(None, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: Schema | None = Field(None, alias="schema", description="llama.cpp's spelling.")

    def required(self) -> Json | None:
        if self.type == "text":
            return None
        if self.json_schema and self.json_schema.schema_ is not None:
            return self.json_schema.schema_
        if self.schema_ is None and self.type == "json_schema" and not self.json_schema:
            raise RequestError("Give the schema in `json_schema.schema`.", "response_format")
        return ANY_OBJECT if self.schema_ is None else self.schema_


def _parsed(schema: object) -> object:
    return parse_embedded(schema) if isinstance(schema, str) else schema


class StructuredOutputs(Body):
    """Takes one of its fields."""

    unsupported = unsupported_fields.STRUCTURED_OUTPUTS

    json_: Annotated[Schema, BeforeValidator(_parsed)] | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[Items[str], Field(min_length=1)] | None = None
    grammar: str | None = Field(None, description="In GBNF or Lark.")

    def given(self) -> list[Json | Grammar]:
        each = [
            self.json_,
            ANY_OBJECT if self.json_object else None,
            None if self.regex is None else Grammar("regex", [self.regex]),
            None if self.choice is None else Grammar("choice", self.choice),
            None if self.grammar is None else Grammar("grammar", [self.grammar]),
        ]
        return [one for one in each if one is not None]


def required_form(
    response_format: ResponseFormat | None, structured: StructuredOutputs | None
) -> Json | Grammar | None:
    schema = response_format.required() if response_format else None
    forms = [*([] if schema is None else [schema]), *(structured.given() if structured else [])]
    if len(forms) > 1:
        message = "Give only one of `response_format` and the fields of `structured_outputs`."
        raise RequestError(message, "structured_outputs")
    form = forms[0] if forms else None
    size = len("|".join(form.options).encode()) if isinstance(form, Grammar) else 0
    if size > MAX_SCHEMA_BYTES:
        message = f"`structured_outputs` has {size} bytes, over the limit of {MAX_SCHEMA_BYTES}."
        raise RequestError(message, "structured_outputs")
    return form
