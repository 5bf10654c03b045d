"""A command's flags, made from the fields of its settings."""

from collections import defaultdict
from inspect import Parameter
from types import UnionType
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo
from typer.core import TyperCommand

from latentgate.settings import Settings

TYPE_NAMES = {int: "INTEGER", float: "NUMBER", dict: "JSON"}


class GroupedCommand(TyperCommand):
    """Rich's panels would group the flags too, but cut long words off in 80 columns."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups = defaultdict(list)
        for flag in self.get_params(ctx):
            groups[getattr(flag, "rich_help_panel", None) or "Other"].append(flag)
        for heading, flags in groups.items():
            with formatter.section(heading):
                formatter.write_dl([flag.get_help_record(ctx) for flag in flags], col_max=26)


def flags_of(settings: type[Settings]) -> list[Parameter]:
    """Each is listed under the heading of the class that first declares its field."""
    classes = [each for each in settings.__mro__ if issubclass(each, Settings)]
    owners = {name: each for each in classes for name in each.model_fields}
    return [
        _flag(name, settings.model_fields[name], owners[name].heading)
        for name in sorted(owners, key=lambda name: classes.index(owners[name]))
    ]


def _flag(name: str, field: FieldInfo, heading: str) -> Parameter:
    """Flags are passed on as text: the settings class parses them, like the environment."""
    declared = field.annotation
    if isinstance(declared, UnionType):  # with None
        declared = get_args(declared)[0]
    origin: Any = get_origin(declared) or declared
    passed: Any = {bool: bool, list: list[str]}.get(origin, str)
    choices = f"[{'|'.join(map(str, get_args(declared)))}]"
    notes = [field.description or ""]
    if field.is_required():
        notes.append("Required.")
    elif field.default or type(field.default) in (int, float):
        default = ", ".join(field.default) if origin is list else field.default
        notes.append(f"Default: {'on' if default is True else default}.")
    option = typer.Option(
        help=" ".join(notes),
        show_default=False,
        metavar=choices if origin is Literal else TYPE_NAMES.get(origin, "TEXT"),
        rich_help_panel=heading,
    )
    return Parameter(
        name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[passed | None, option]
    )
