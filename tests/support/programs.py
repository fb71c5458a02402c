"""Small exported programs for tests: making, editing and running them."""

import json
import warnings
import zipfile
from collections import Counter

import pytest
import torch

from graphopt.formats.files import open_source
from graphopt.formats.pt2.load import load
from graphopt.runtimes.runtime import Runtime
from graphopt.runtimes.worker import Worker

MODEL = "models/model.json"
WEIGHTS = "data/weights/model_weights_config.json"
CONSTANTS = "data/constants/model_constants_config.json"
SAMPLES = "data/sample_inputs/model.pt"


@pytest.fixture(scope="module", autouse=True)
def in_process():
    """Run the worker's functions here, where torch is imported already. A new process takes seconds."""
    worker = Worker()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runtime, "_start", lambda self: None)
        patch.setattr(Runtime, "call", lambda self, function, *args: function(worker, *args))
        yield


class Net(torch.nn.Module):
    """`forward(net, *inputs)` as a module. A keyword is a submodule, a parameter, or else a buffer."""

    def __init__(self, forward, **members):
        super().__init__()
        self.function = forward
        for name, member in members.items():
            is_buffer = type(member) is torch.Tensor
            (self.register_buffer if is_buffer else self.__setattr__)(name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def export(path, model, *inputs, dynamic=None, then=lambda program: program, **options):
    """`model` is a module or a plain function. `dynamic` has an entry for each input."""
    module = model if isinstance(model, torch.nn.Module) else Net(lambda _, *xs: model(*xs))
    with warnings.catch_warnings(action="ignore"):
        shapes = dynamic and ((tuple(dynamic),) if isinstance(module, Net) else tuple(dynamic))
        program = torch.export.export(module, inputs, dynamic_shapes=shapes, **options)
        torch.export.save(then(program), path)
    return path


def read(path):
    return load(open_source(path))


def calls(path):
    """The operators of a program without their overloads, nested ones too, by count."""
    return Counter(node.op.split(".")[-2 if "::" not in node.op else -1] for node in read(path).graph.walk())


def module_of(path):
    with warnings.catch_warnings(action="ignore"):
        return torch.export.load(path).module()


def entries_of(path):
    """By name below the top folder. JSON is parsed."""
    with zipfile.ZipFile(path) as archive:
        found = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    return {name: json.loads(data) if name.endswith(".json") else data for name, data in found.items()}


def zipped(path, entries, compression=zipfile.ZIP_STORED, folder="model/"):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(folder + name, data if isinstance(data, bytes | str) else json.dumps(data))
    return path


def edited(source, path, edit):
    """A copy of an archive, after `edit` has changed its entries."""
    entries = entries_of(source)
    edit(entries)
    return zipped(path, entries)


def graph_of(entries):
    return entries[MODEL]["graph_module"]["graph"]


def same(got, want, **tolerance):
    """Equal to the bit unless a tolerance is given; any NaN equals any other."""
    torch.testing.assert_close(got, want, equal_nan=True, **({"rtol": 0, "atol": 0} | tolerance))
