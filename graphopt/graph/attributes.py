"""What an attribute is when a node leaves it out."""

from typing import Any

from graphopt.graph.signatures import Schema, versions

# The specification gives these defaults in prose.
_ALL = {"strides": 1, "dilations": 1, "pads": 0, "output_padding": 0}


def default_of(schema: Schema | None, name: str) -> Any:
    """An attribute that only a later opset has, such as `allowzero`, has its default in earlier ones."""
    for version in (schema, *(v for v in versions(schema.op) if v.since > schema.since)) if schema else ():
        if name in version.attrs:
            return version.attrs[name].default
    return None


def is_default(schema: Schema, name: str, given: Any) -> bool:
    if name in _ALL and name in schema.attrs and isinstance(given, tuple):
        return all(item == _ALL[name] for item in given)
    if name == "kernel_shape" and "Conv" in schema.op:  # it repeats the weights' shape
        return True
    return bool(given == default_of(schema, name))
