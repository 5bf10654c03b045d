"""The base of every stored value."""

import msgspec


class Value(msgspec.Struct, omit_defaults=True):
    """Stored without the fields that hold their default, so never change a default."""
