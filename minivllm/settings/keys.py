"""A named API key, with its limits."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from minivllm.settings.values import ANY_CASE, Key, from_json, matching, split_names, usual_name

MAX_KEYS = 10_000


class KeySettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)

    key: Key = Field(repr=False)
    max_requests: int | None = Field(None, ge=1, le=10**9, description="Open at once.")
    tokens_per_minute: int | None = Field(None, ge=1, le=10**12)
    models: Annotated[tuple[str, ...], BeforeValidator(split_names)] | None = Field(
        None, description="Unset: all."
    )
    priority: Annotated[Literal["high", "normal", "low"], ANY_CASE] | None = Field(
        None, description="Of its requests, unless they ask for low. Unset: as they ask."
    )


def _distinct(keys: dict[str, KeySettings]) -> dict[str, KeySettings]:
    owners: dict[str, str] = {}
    for name, each in keys.items():
        if (first := owners.setdefault(each.key, name)) != name:
            raise ValueError(f"{first} and {name} have the same key")
    return keys


def _with_tables(given: Any) -> Any:
    """Take `NAME = "secret"` for a key with no limits, and a field's name in any letter case."""
    if not isinstance(given := from_json(given), dict):
        return given
    tables = {
        name: each if isinstance(each, dict) else {"key": each} for name, each in given.items()
    }
    return {
        name: {usual_name(field): value for field, value in table.items()}
        for name, table in tables.items()
    }


KeyName = Annotated[str, matching(r"[\w.@-]{1,64}", "up to 64 letters, digits or _.@-")]
Keys = Annotated[
    dict[KeyName, KeySettings],
    Field(max_length=MAX_KEYS),
    BeforeValidator(_with_tables),
    AfterValidator(_distinct),
]
