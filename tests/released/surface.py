"""Print the public surface of the graphopt that is on the path, as JSON. Run it at each release."""

import dataclasses
import inspect
import json
import subprocess
import sys
from pathlib import Path

import graphopt
from graphopt.cli.main import cli
from graphopt.options import Options

ENCODER = Path(__file__).parents[2] / "fixtures" / "encoder.onnx"


def _json(*arguments):
    command = [sys.executable, "-m", "graphopt", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def _members(thing):
    if dataclasses.is_dataclass(thing):
        return [f".{field.name}" for field in dataclasses.fields(thing) if field.name[0] != "_"]
    if inspect.isclass(thing):
        return [f" is a {base.__name__}" for base in thing.__mro__[1:-3]]
    parameters = inspect.signature(thing).parameters.values()
    return [f" argument {k}: {p.replace(annotation=p.empty)}" for k, p in enumerate(parameters)]


def surface():
    """By kind, the facts that a user's program may rely on."""
    rules = _json("rules")
    rules = rules["rules"] if isinstance(rules, dict) else rules
    printed = {
        "rewrite": _json("rewrite", ENCODER, "--dry-run"),
        "verify": _json("verify", ENCODER, ENCODER),
        "inspect": _json("inspect", ENCODER),
        "rules": rules[0],
    }
    return {
        "flags": [
            f"{name} {flag}"
            for name, command in cli.commands.items()
            for parameter in command.params
            for flag in (*parameter.opts, *parameter.secondary_opts)
            if flag.startswith("-")
        ],
        "commands": [*cli.commands],
        "python": [
            name + member for name in graphopt.__all__ for member in ["", *_members(getattr(graphopt, name))]
        ],
        "keywords": [field.name for field in dataclasses.fields(Options)],
        "json": [
            f"{name} {key}: {type(v).__name__}" for name, found in printed.items() for key, v in found.items()
        ],
        "selectors": sorted(
            {word for rule in rules for word in (rule["name"], rule["topic"], *rule["tags"])}
        ),
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=0))
