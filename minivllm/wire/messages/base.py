"""The base of every message."""

from msgspec import Struct


class Message(Struct, tag_field="@"):
    """A record that the codec can carry, alone or inside another.

    Each `tag` and each field's wire name is fixed: recordings and `tap --type` depend on them.
    """
