"""The names that docs/kernels.md makes public keep their import path and their arguments."""

import inspect
import re
from pathlib import Path

import pytest

from graphopt.kernels import structured

PAGE = (Path(__file__).parents[2] / "docs" / "kernels.md").read_text("utf-8")
RELEASED = {
    "forward": "(name, x, *, out=None, backend='auto', **parameters)",
    "forward_": "(name, x, *, backend='auto', **parameters)",
    "backward": "(name, gradient, x, *, from_result=False, out=None, backend='auto', **parameters)",
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_function_keeps_its_arguments(name):
    parameters = inspect.signature(getattr(structured, name)).parameters.values()
    assert str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters])) == RELEASED[name]


def test_the_page_shows_the_public_names_and_no_others():
    imports = re.findall(r"from (graphopt\S*) import (.*)", PAGE)
    assert imports == [(structured.__name__, ", ".join(structured.__all__))]
    assert RELEASED.keys() <= {*structured.__all__}


def test_the_pages_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(example, scope := {})
    assert scope["dx"].shape == scope["x"].shape
