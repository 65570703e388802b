"""What a program can rely on, listed from the outside so that any release can be asked."""

import argparse
import inspect
import json

import minivllm
from minivllm.cli.parser import build_parser
from minivllm.settings import Settings


def exports():
    """Each exported class's arguments, and its public methods' arguments, in order."""
    found = {}
    for name in minivllm.__all__:
        kind = getattr(minivllm, name)
        if hasattr(kind, "model_fields"):
            found[name] = sorted(kind.model_fields)
        else:
            found[name] = list(inspect.signature(kind.__init__).parameters)
    for name, method in vars(minivllm.LLM).items():
        if not name.startswith("_"):
            found[f"LLM.{name}"] = list(inspect.signature(method).parameters)
    return found


def flags(parser=None, command="minivllm"):
    found = []
    for action in (parser or build_parser())._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                found += flags(inner, f"{command} {name}")
        else:
            found += [f"{command} {flag}" for flag in action.option_strings or [action.dest]]
    return found


def settings():
    return Settings().model_dump(mode="json", exclude={"state_dir"})


def routes(server):
    """Each route, and each field of its body."""
    document, found = server.call("/openapi.json")[1], []
    for path, methods in document["paths"].items():
        for method in methods.keys() - {"parameters"}:
            found.append(route := f"{method.upper()} {path}")
            if body := methods[method].get("requestBody"):
                name = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
                fields = document["components"]["schemas"][name]["properties"]
                found += [f"{route} {field}" for field in fields]
    return sorted(found)


def metrics(server):
    with server.open("/metrics") as response:
        lines = response.read().decode().splitlines()
    return sorted(line.removeprefix("# TYPE ") for line in lines if line.startswith("# TYPE "))


def paths_in(value, path=""):
    """The place of every key in some JSON."""
    if isinstance(value, list):
        return {found for item in value for found in paths_in(item, f"{path}[]")}
    if isinstance(value, dict):
        return {path}.union(*(paths_in(item, f"{path}.{key}") for key, item in value.items()))
    return {path}


def read(path):
    return json.loads(path.read_text())
