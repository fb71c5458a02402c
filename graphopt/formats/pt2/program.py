"""What an exported program holds besides its graph: the signature, and the weights in the archive."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphopt.errors import ModelError
from graphopt.formats.pt2.archive import Archive
from graphopt.formats.pt2.calls import names_in
from graphopt.formats.pt2.schema import DTYPES, STRIDED, Json, only
from graphopt.formats.pt2.symbols import Symbols
from graphopt.graph.dtypes import Array, DType
from graphopt.graph.ir import Model
from graphopt.graph.tensor import Deferred, FileRange, Tensor

#: The state dict, and the tensors and objects that are not in it.
FOLDERS = ("weights", "constants")
#: The inputs that the archive supplies, and the field of each that holds its name in the module.
LIFTED = {
    "parameter": "parameter_name",
    "buffer": "buffer_name",
    "tensor_constant": "tensor_constant_name",
    "custom_obj": "custom_obj_name",
}


@dataclass(frozen=True, slots=True)
class Weight:
    #: A key of `LIFTED`.
    kind: str
    #: Its name in the graph, and in the module.
    name: str
    path: str
    folder: str
    payload: Json
    #: None for a pickled object, and for a tensor that was saved without its values.
    tensor: Tensor | None

    @property
    def entry(self) -> str:
        return f"data/{self.folder}/{self.payload['path_name']}"


@dataclass(frozen=True, slots=True)
class Program:
    """The `source` of a model that was read from a .pt2 file."""

    archive: Archive
    #: Which of the archive's programs this is.
    name: str
    document: Json
    #: For each of `FOLDERS`.
    configs: dict[str, Json]
    #: By their names in the graph.
    weights: dict[str, Weight]
    symbols: Symbols

    def specs(self, side: str) -> list[tuple[str, Any]]:
        """The kind and the details of each "input" or "output" of the graph."""
        return [only(spec) for spec in self.document["graph_module"]["signature"][f"{side}_specs"]]

    @property
    def is_functional(self) -> bool:
        """Whether torch refuses to load it if any call writes to a tensor."""
        return "TRAINING" not in (self.document.get("verifiers") or ["TRAINING"])

    def named_in_signature(self) -> set[str]:
        """The inputs that an output updates or is the gradient of, by their names in the graph."""
        details = [d for _, d in self.specs("output") if isinstance(d, dict)]
        fields = ("buffer_name", "parameter_name", "user_input_name")
        targets = {d[field] for d in details for field in fields if isinstance(d.get(field), str)}
        return targets | {weight.name for weight in self.weights.values() if weight.path in targets}

    def preserved_names(self) -> list[str]:
        """The values at the boundaries of submodules whose signatures were preserved."""
        calls = (entry.get("signature") for entry in self.document["graph_module"]["module_call_graph"])
        return [name for call in calls if call for name in names_in([call["inputs"], call["outputs"]])]


def program_of(model: Model) -> Program:
    assert isinstance(model.source, Program)
    return model.source


def document_entry(name: str) -> str:
    return f"models/{name}.json"


def config_entry(name: str, folder: str) -> str:
    return f"data/{folder}/{name}_{folder}_config.json"


def samples_entry(name: str) -> str:
    return f"data/sample_inputs/{name}.pt"


def read_weight(archive: Archive, configs: dict[str, Json], kind: str, spec: Json) -> Weight:
    path = spec[LIFTED[kind]]
    folder = next((folder for folder in FOLDERS if path in configs[folder]["config"]), None)
    if folder is None:
        raise ModelError(f"its weight {path!r} is missing")
    payload = configs[folder]["config"][path]
    entry = archive.entries.get(f"data/{folder}/{payload['path_name']}")
    if entry is None:
        raise ModelError(f"its weight {path!r} is missing: it lacks the entry {payload['path_name']!r}")
    meta, tensor = payload.get("tensor_meta"), None
    if meta and not payload["use_pickle"] and meta["dtype"] in DTYPES and meta["layout"] == STRIDED:
        sizes, strides = ([size.get("as_int", -1) for size in meta[key]] for key in ("sizes", "strides"))
        offset = meta["storage_offset"].get("as_int", -1)
        if entry.data.length or 0 in sizes:
            tensor = strided(
                entry.data, DTYPES[meta["dtype"]], sizes, strides, offset, f"its weight {path!r}"
            )
    return Weight(kind, spec["arg"]["name"], path, folder, payload, tensor)


def strided(
    storage: FileRange, dtype: DType, sizes: list[int], strides: list[int], offset: int, what: str
) -> Tensor:
    """The tensor that torch.as_strided would make of these bytes."""
    numbers = (offset, *sizes, *strides)
    if len(sizes) != len(strides) or len(sizes) > 64 or not all(0 <= n < 2**63 for n in numbers):
        raise ModelError(f"{what} has impossible sizes or strides")
    shape, width = tuple(map(int, sizes)), dtype.bits // 8
    if 0 in shape:
        return Tensor(dtype, shape, b"")
    span = width * (1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)))
    if (needed := offset * width + span) > storage.length:
        raise ModelError(f"{what} is short: it needs {needed} bytes, and has {storage.length}")
    data = FileRange(storage.path, storage.offset + offset * width, span, storage.owner)
    if all(shape[i] == 1 or stride == math.prod(shape[i + 1 :]) for i, stride in enumerate(strides)):
        return Tensor(dtype, shape, data)

    def gather() -> Array:
        flat = np.frombuffer(b"".join(data.chunks()), dtype.numpy)
        steps = [stride * width * (size > 1) for size, stride in zip(shape, strides, strict=True)]
        return np.ndarray(shape, flat.dtype, flat.view(np.uint8), strides=steps).copy()

    return Tensor(dtype, shape, Deferred(gather))
