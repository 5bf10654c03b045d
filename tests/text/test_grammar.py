"""What the token masks admit, for schemas as generators and people write them."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher

from latentgate_models.contract import RequestError
from latentgate_models.contract.text import TextRequest, ToolChoice
from latentgate_models.loader.hub import locate
from latentgate_models.text.inputs.tokenizer import Vocabulary
from latentgate_models.text.outputs.formats.reply import ReplyFormat, ToolCallFormat
from latentgate_models.text.outputs.grammar.constraint import constrain
from latentgate_models.text.outputs.grammar.schema import read_parameters
from latentgate_models.text.outputs.grammar.schema_rules import ValueRules
from latentgate_models.text.outputs.parser import OutputParser
from tests.processes import SMOL

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
LLAMA = ToolCallFormat(('{"name": "',), ('", "parameters": ',), (), ("}",))
REPLY = ReplyFormat("<think>", "</think>", calls=LLAMA)


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary(locate(SMOL), 49152, [])


class Grammar:
    """`document in grammar`: whether the masks let a model write it, and end."""

    def __init__(self, vocabulary, schema, tool=False, position="text", others=()):
        tools = [*others, {"function": {"name": "f", "parameters": schema}}] if tool else []
        choice = ToolChoice("required" if tool else "auto")
        request = TextRequest([], json_schema=None if tool else schema, tool_choice=choice)
        self.position = "answer" if tool and position == "text" else position
        self.start = constrain(vocabulary, request, tools, REPLY, self.position)
        self.vocabulary, self.tool = vocabulary, tool

    def __contains__(self, document):
        text = document if isinstance(document, str) else json.dumps(document, ensure_ascii=False)
        rest = (f'{{"name": "f", "parameters": {text}}}' if self.tool else text).encode()
        constraint = self.start.fork()
        parser = OutputParser(REPLY, self.position, constraint)
        while rest:
            mask = parser.allowed()
            assert mask.any()
            starts = (self.vocabulary.guide.tokenize_bytes(rest[:n])[0] for n in range(24, 0, -1))
            token = next((t for t in starts if mask[t >> 5] >> (t & 31) & 1), None)
            if token is None:
                return False
            constraint.accept(token)
            parser.feed(piece := self.vocabulary.pieces[token], last=False)
            rest = rest[len(piece) :]
        return constraint.matcher.is_accepting()


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


class Members(list):
    """An object as pairs, so that it can repeat a key."""

    required = ()


def write(value):
    if isinstance(value, Members):
        return "{" + ", ".join(f"{write(key)}: {write(v)}" for key, v in value) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(write, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def objects_in(value):
    if isinstance(value, Members):
        yield value
        value = [inner for _, inner in value]
    for inner in value if isinstance(value, list) else ():
        yield from objects_in(inner)


SCALARS = [(INTEGER, -12), (STRING, 'a", "a": {'), ({"enum": ["x", None]}, None), ({}, 1.5)]
KEYS = st.lists(st.sampled_from(["a", "ab", "abc", "end", "é", 'q"', "a b", ""]), unique=True)


@st.composite
def objects(draw, definitions, depth=2):
    """A schema of an object, and a document for it."""
    values = {key: draw(anything(definitions, depth)) for key in draw(KEYS)[:4]}
    required = [key for key in values if draw(st.booleans())]
    members = Members((key, values[key][1]) for key in required)
    members.required = required
    more = [(k, v) for k, (_, v) in values.items() if k not in required and draw(st.booleans())]
    properties = {key: schema for key, (schema, _) in values.items()}
    schema = {"type": "object", "properties": properties, "required": required[::-1]}
    form = draw(st.sampled_from(["closed", "open", "allOf"]))
    if form == "allOf":
        schema["allOf"] = [{"properties": {k: v}} for k, v in schema.pop("properties").items()]
        schema["allOf"].append({})
    else:
        schema["additionalProperties"] = form == "open"
        more += [("other", 1), ("others", Members([("other", 2)]))] * (form == "open")
    for member in more:
        members.insert(draw(st.integers(0, len(members))), member)
    return schema, members


@st.composite
def anything(draw, definitions, depth):
    form = draw(st.sampled_from(["scalar", "object", "array", "anyOf", "$ref"]))
    if form == "scalar" or not depth:
        return draw(st.sampled_from(SCALARS))
    schema, value = draw(objects(definitions, depth - 1))
    if form == "array":
        return {"type": "array", "items": schema}, [value] * draw(st.integers(0, 2))
    if form == "anyOf":
        return {"anyOf": [{"type": "null"}, schema, record(["z"], z=INTEGER)]}, value
    if form == "$ref":
        definitions[name := f"d{len(definitions)}"] = schema
        return {"$ref": f"#/$defs/{name}"}, value
    return schema, value


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(data=st.data(), tool=st.booleans())
def test_optional_keys_come_in_any_order_required_ones_in_theirs_and_none_twice(
    vocabulary, data, tool
):
    schema, document = data.draw(objects(definitions := {}))
    schema = schema | {"$defs": definitions}
    jsonschema.validate(json.loads(write(document)), schema)
    grammar = Grammar(vocabulary, schema, tool)
    assert write(document) in grammar

    members = data.draw(st.sampled_from(list(objects_in(document))))
    good, wrong = list(members), []
    places = [i for i, (key, _) in enumerate(good) if key in members.required]
    if good:
        wrong.append([*good, data.draw(st.sampled_from(good))])
    if places:
        gone = data.draw(st.sampled_from(places))
        wrong.append(good[:gone] + good[gone + 1 :])
    if len(places) > 1:
        wrong.append(good[::-1])
    for members[:] in wrong:
        assert write(document) not in grammar


@pytest.mark.parametrize("count", [57, 58, 70])
@pytest.mark.parametrize("tool", [False, True])
def test_an_object_with_more_optional_keys_than_a_rule_has_bits(vocabulary, count, tool):
    keys = [f"key_{i}" for i in range(count)]
    schema = record(["id"], id=STRING, **dict.fromkeys(keys, INTEGER))
    grammar = Grammar(vocabulary, schema | {"additionalProperties": False}, tool)
    document = dict.fromkeys(reversed(keys), 1) | {"id": "x"}
    assert document in grammar
    assert {"key_1": 1, "id": "x", "key_10": 1} in grammar
    assert {"key_1": 1} not in grammar
    for key in "key_1", keys[-1]:
        assert f'{{"id": "x", "{key}": 1, "{key}": 1}}' not in grammar
        assert f'{json.dumps(document)[:-1]}, "{key}": 1}}' not in grammar


def test_no_key_comes_twice_among_more_keys_than_tokens_can_end(vocabulary):
    keys = ["", ".", "é", 'q"', "a)", *(f"k{i}" for i in range(400))]
    grammar = Grammar(vocabulary, {"type": "object"})
    opening = write(dict.fromkeys(keys, 1))[:-1]
    assert f'{opening}, "k400": 1, "..": 1}}' in grammar
    for key in keys[:6]:
        assert f"{opening}, {write(key)}: 1}}" not in grammar


def test_as_many_tools_as_a_request_may_have(vocabulary):
    def tool(i):
        fields = {f"f{i}_{j}": {"enum": [i, j]} if j % 5 else STRING for j in range(50)}
        return {"function": {"name": "f" if i == 99 else f"g{i}", "parameters": record(**fields)}}

    others = [tool(i) for i in range(128) if i != 99]
    grammar = Grammar(vocabulary, tool(99)["function"]["parameters"], tool=True, others=others)
    assert {"f99_49": 49, "f99_0": "x"} in grammar
    assert {"f99_49": 48} not in grammar


BOUNDS = st.dictionaries(
    st.sampled_from(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]),
    st.integers(-3, 3) | st.integers(-(10**13), 10**13) | st.floats(-1e13, 1e13),
)
LENGTHS = st.dictionaries(st.sampled_from(["minLength", "maxLength"]), st.integers(0, 10**6))


@settings(max_examples=300)
@given(BOUNDS, LENGTHS, st.sampled_from(["integer", "number", "string"]))
def test_no_range_keeps_a_tool_from_being_called(bounds, lengths, kind):
    rules = ValueRules()
    start = rules.add(read_parameters(record(it={"type": kind} | bounds | lengths)))
    assert not LLMatcher.validate_grammar(f"start: {start}\n{rules}")


TEA = record(["on"], on={"type": "boolean"}) | {
    "allOf": [{"properties": {"kind": {"const": "tea"}}, "required": ["kind"]}]
}


@pytest.mark.parametrize(
    "schema", [TEA, {"$ref": "#/$defs/it", "$defs": {"it": TEA}}], ids=["allOf", "$ref"]
)
def test_a_tools_arguments_may_be_declared_in_several_places(vocabulary, schema):
    grammar = Grammar(vocabulary, schema, tool=True)
    assert {"on": True, "kind": "tea"} in grammar
    for wrong in {"on": True}, {"on": True, "kind": "rum"}, {"on": True, "kind": "tea", "x": 1}:
        assert wrong not in grammar


@pytest.mark.parametrize(
    ("odd", "keyword"),
    [
        ({"type": "string", "pattern": r"(a)\1"}, "pattern"),
        ({"$ref": "#/nowhere"}, r"\$ref"),
        ({"type": "any"}, "type"),
        ({"required": True}, "required"),
        ({"not": {"const": "b"}}, "not"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no value"),
    ],
)
def test_a_tool_lets_go_of_one_keyword_where_a_format_is_refused(vocabulary, odd, keyword):
    schema = record(["odd", "code"], odd=odd, code={"type": "string", "pattern": "^[A-Z]+$"})
    grammar = Grammar(vocabulary, schema, tool=True)
    assert {"odd": "aa", "code": "AB"} in grammar
    assert {"odd": "aa", "code": "ab"} not in grammar
    with pytest.raises(RequestError, match=keyword):
        Grammar(vocabulary, schema)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Tree(pydantic.BaseModel):
    kind: Literal["tree"]
    children: list["Tree"] = []


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"]


ID = "9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d"
PYDANTIC = [
    (pydantic.UUID4, ID, ID.replace("-4", "-1")),
    (uuid.UUID, ID, "x"),
    (pathlib.Path, "/a b", 1),
    (bytes, "abc", 1),
    (pydantic.SecretStr, "abc", 1),
    (pydantic.HttpUrl, "https://example.com/a", ""),
    (ipaddress.IPv4Network, "10.0.0.0/8", 1),
    (decimal.Decimal, "1.50", None),
    (datetime.date, "2020-02-29", "today"),
    (datetime.timedelta, "P3D", "3"),
    (tuple[int, str], [1, "a"], [1]),
    (pydantic.conlist(int, min_length=2, max_length=3), [1, 2, 3], [1, 2, 3, 4]),
    (dict[Colour, int], {"blue": 1, "red": 2}, {"green": 1}),
    (dict[pydantic.UUID4, int], {ID: 1}, {"a": 1}),
    (dict[pydantic.constr(pattern="^x"), int], {"xa": 1}, {"xa": "1"}),
    (Annotated[dict[str, int], pydantic.Field(min_length=1, max_length=2)], {"a": 1}, {}),
    (
        Annotated[Tree | Leaf, pydantic.Field(discriminator="kind")],
        {"children": [{"kind": "tree"}], "kind": "tree"},
        {"kind": "tree", "children": [{"kind": "leaf"}]},
    ),
]
NAMES = {"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER}
EMAIL = r"^(?!\.)(?!.*\.\.)[\w'+\-\.]*[\w+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
WRITTEN = [
    (NAMES, {"b": 1, "a": 2}, {"a": "1"}),
    (NAMES | {"propertyNames": {"maxLength": 2}}, {"ab": 1}, {"abc": 1}),
    (STRING | {"format": "email", "pattern": EMAIL}, "a.b@example.com", "a..b@example.com"),
    (STRING | {"format": "nanoid", "pattern": "^[a-z]{3}$"}, "abc", "ab"),
    (INTEGER | {"minimum": 1 - 2**53, "maximum": 2**53 - 1}, -5, 0.5),
    ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, 0.5, -1),
    ({"type": "array", "items": [INTEGER], "additionalItems": STRING}, [1, "a"], [1, 2]),
    ({"enum": [{"a": [1]}, "b"]}, {"a": [1]}, {"a": []}),
    ({"type": "array", "items": INTEGER, "maxItems": 2**53}, [1, 2], ["a"]),
    (STRING | {"minLength": 1, "maxLength": 2**53 - 1}, "a", ""),
    (record(["🦀"], **{"🦀": {"const": "\x7f/\n🦀"}}), {"🦀": "\x7f/\n🦀"}, {"🦀": ""}),
    (record(ab={}) | {"patternProperties": {"^a": INTEGER, "^b": False}}, {"ab": 1}, {"ab": ""}),
    (NAMES | {"propertyNames": {"anyOf": [{"const": "a"}, {"const": "b"}]}}, {"b": 1}, {"c": 1}),
    (record(a={"not": {}}, b={}), {"b": 1}, {"a": 1}),
    (record(a={}, b={}, c={}) | {"maxProperties": 2}, {"c": 1, "a": 1}, dict.fromkeys("abc")),
    (record(a={}, b={}) | {"minProperties": 1}, {"b": 1}, {}),
    ({"patternProperties": {"^a": INTEGER, "b$": {"minimum": 5}}}, {"ab": 5, "c": ""}, {"ab": 4}),
    (
        {"patternProperties": {"^a": {}, "^b": {}}, "additionalProperties": False},
        {"b": 1},
        {"c": 1},
    ),
]


@pytest.mark.parametrize(("annotation", "good", "bad"), PYDANTIC)
def test_pydantics_types(vocabulary, annotation, good, bad):
    grammar = Grammar(vocabulary, pydantic.create_model("M", it=annotation).model_json_schema())
    assert {"it": good} in grammar
    assert {"it": bad} not in grammar


@pytest.mark.parametrize(("schema", "good", "bad"), WRITTEN)
def test_zods_forms_and_other_keywords(vocabulary, schema, good, bad):
    grammar = Grammar(vocabulary, record(it=schema))
    assert {"it": good} in grammar
    assert {"it": bad} not in grammar


@pytest.mark.parametrize(
    ("names", "good", "bad"),
    [
        ({"pattern": "^[a-z]*$"}, "", "A"),
        ({"pattern": "^(?!x)"}, 'q"', "xq"),
        ({"minLength": 1, "maxLength": 2}, "é東", "abc"),
        ({"format": "uuid"}, ID, "a"),
    ],
)
def test_property_names_holds_for_declared_and_listed_keys(vocabulary, names, good, bad):
    listed = names | {"enum": [good, bad]}
    for schema in (
        record(**{good: {}, bad: {}}) | {"propertyNames": names},
        {"propertyNames": listed},
        {"propertyNames": {"anyOf": [listed, {"const": "z"}]}},
    ):
        grammar = Grammar(vocabulary, schema)
        assert {good: 1} in grammar
        assert {bad: 1} not in grammar
    with pytest.raises(RequestError, match="no value"):
        Grammar(vocabulary, record([bad]) | {"propertyNames": names})


def test_a_continued_message_that_a_schema_holds_cannot_become_a_call(vocabulary):
    request, tools = TextRequest([], json_schema=INTEGER), [{"function": {"name": "f"}}]
    grammar = Grammar(vocabulary, INTEGER)
    grammar.start = constrain(vocabulary, request, tools, REPLY, "text")
    assert 12 in grammar
    assert {"name": "f", "parameters": {}} not in grammar


@pytest.mark.parametrize(("position", "start"), [("reasoning", ""), ("start", "<think>")])
@pytest.mark.parametrize("tool", [False, True])
def test_reasoning_whose_end_is_several_tokens(vocabulary, position, start, tool):
    grammar = Grammar(vocabulary, {"additionalProperties": INTEGER}, tool, position)
    grammar.tool, form = False, '{"name": "f", "parameters": %s}' if tool else "%s"
    reasoning = start + 'Say {"a": 1, "a": "</think>\n\n'
    assert reasoning + form % '{"a": 1}' in grammar
    assert reasoning + form % '{"a": 1, "a": 1}' not in grammar
    assert reasoning + "Yes." not in grammar
