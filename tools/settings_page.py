"""Write the tables of docs/settings.md from the code: `python -m tools.settings_page`."""

from pathlib import Path

from minivllm.settings.table import LIVE_SETTINGS, EngineSettings, Settings, choices_of

PAGE = Path(__file__).resolve().parents[1] / "docs/settings.md"
MARK = "<!-- `python -m tools.settings_page` writes the rest from minivllm/settings/table.py. -->"


def bounds(name: str) -> str:
    schema = Settings.model_json_schema()["properties"][name]
    schema = schema.get("anyOf", [schema])[0]
    low = f"{schema['minimum']:,}" if "minimum" in schema else ""
    if "exclusiveMinimum" in schema:
        low = f"over {schema['exclusiveMinimum']}"
    elif low and "maximum" not in schema:
        low = f"from {low}"
    return f"{low} to {schema['maximum']:,}" if "maximum" in schema else low


def row(name: str) -> str:
    field = Settings.model_fields[name]
    default = ""
    if field.default not in (None, ()) and not field.default_factory:
        default = f"`{str(field.default).lower() if field.annotation is bool else field.default}`"
    values = ", ".join(f"`{each}`" for each in choices_of(name)) or bounds(name)
    live = " **Live.**" if name in LIVE_SETTINGS else ""
    return f"| `{name}` | {default} | {values} | {field.description}{live} |"


def table(title: str, names: list[str]) -> str:
    head = [f"## {title}", "", "| setting | default | values | |", "| --- | --- | --- | --- |"]
    return "\n".join([*head, *map(row, names)]) + "\n"


def page() -> str:
    everywhere = list(EngineSettings.model_fields)
    server = [name for name in Settings.model_fields if name not in everywhere]
    tables = table("With or without a server", everywhere), table("For a server only", server)
    return "\n".join([PAGE.read_text().partition(MARK)[0] + MARK + "\n", *tables])


if __name__ == "__main__":
    PAGE.write_text(page())
