"""The base of every stored value."""

import msgspec


class Value(msgspec.Struct, frozen=True, omit_defaults=True):
    """Immutable, and stored without the fields that hold their default: never change a default."""
