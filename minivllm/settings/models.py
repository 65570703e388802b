"""The further models that a server offers, each with the settings that differ for it."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from minivllm.settings.values import from_json, usual_name

MAX_MODELS = 256
# The top level's values of these describe its own model, so no other inherits them.
NOT_INHERITED = (
    *("model", "revision", "chat_template", "pooling"),
    *("precision", "dtype", "arithmetic", "kv_dtype"),
    *("speculation", "draft_model", "max_model_len", "kv_cache_tokens", "workers", "adapters"),
)
INHERITED = (
    *("device", "backend", "threads", "deterministic", "max_batch_size", "max_batch_tokens"),
    *(
        "max_output_tokens",
        "kv_cache_fraction",
        "prefix_cache_mb",
        "min_acceptance",
        "keep_alive_s",
    ),
)


def _as_tables(given: Any) -> Any:
    """Take a list, perhaps with commas, of `MODEL` or `NAME=MODEL`, or else a table for each."""
    given = from_json(given)
    listed = given.split(",") if isinstance(given, str) else given
    if isinstance(listed, list) and all(isinstance(each, str) for each in listed):
        given = dict(_named(each.strip()) for each in listed if each.strip())
    if not isinstance(given, dict):
        return given
    tables = {
        name: each if isinstance(each, dict) else {"model": each} for name, each in given.items()
    }
    return {
        name: {"model": name} | {usual_name(setting): value for setting, value in table.items()}
        for name, table in tables.items()
    }


def _named(text: str) -> tuple[str, str]:
    name, equals, model = text.partition("=")
    return (name.strip(), model.strip()) if equals and "/" not in name else (text, text)


def _checked(models: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    if len({name.lower() for name in models}) < len(models):
        raise ValueError("Two names differ only in their letter case")
    for name, table in models.items():
        if not (name.isprintable() and 0 < len(name) <= 256):
            raise ValueError("A name must have 1 to 256 printable characters")
        for setting in table.keys() - {*NOT_INHERITED, *INHERITED}:
            if isinstance(table[setting], dict):
                raise ValueError(f'A name with a dot needs quotes: [models."{name}.{setting}"]')
            known = ", ".join(NOT_INHERITED + INHERITED)
            raise ValueError(f"The model {name} cannot have its own {setting}; it may have {known}")
    return models


Models = Annotated[
    dict[str, dict[str, Any]],
    Field(max_length=MAX_MODELS),
    BeforeValidator(_as_tables),
    AfterValidator(_checked),
]
