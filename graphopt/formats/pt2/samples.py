"""The sample inputs of an archive, read from their pickle without calling or importing anything it names."""

import io
import pickle
import pickletools
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from graphopt.formats.pt2.archive import locate
from graphopt.formats.pt2.program import Program, samples_entry, strided
from graphopt.graph.dtypes import Array, DType
from graphopt.graph.tensor import FileRange

#: Larger sample inputs are passed over.
MAX_BYTES = 256 << 20
_MAX_PARTS = 100_000
_STORAGES = {
    "Bool": DType.BOOL, "Byte": DType.UINT8, "Char": DType.INT8, "Short": DType.INT16, "Int": DType.INT32,
    "Long": DType.INT64, "Half": DType.FLOAT16, "BFloat16": DType.BFLOAT16, "Float": DType.FLOAT32,
    "Double": DType.FLOAT64, "ComplexFloat": DType.COMPLEX64, "ComplexDouble": DType.COMPLEX128,
}  # fmt: skip


def sample_inputs(program: Program) -> list[Any] | None:
    """The arguments that the program was exported with, flattened. None unless they are plain data."""
    entry = program.archive.entries.get(samples_entry(program.name))
    if entry is None or not 0 < entry.data.length <= MAX_BYTES:
        return None
    try:
        return [*_leaves(_Reader(entry.data).load())]
    except Exception:  # a pickle can fail in any way, and generated inputs serve instead
        return None


class _Reader(pickle._Unpickler):  # the C one sizes its memo by numbers in the file
    def __init__(self, outer: FileRange) -> None:
        self.file, self.outer, self.room = io.BytesIO(b"".join(outer.chunks())), outer, MAX_BYTES
        with zipfile.ZipFile(self.file) as inner:
            self.members = {m.filename.partition("/")[2]: m for m in inner.infolist() if not m.compress_type}
            stream = inner.read(self.members["data.pkl"])
        # The first allocates whatever length the file states, and the others look up registered classes.
        if any(op.name.startswith(("BYTEARRAY", "EXT")) for op, _, _ in pickletools.genops(stream)):
            raise pickle.UnpicklingError
        super().__init__(io.BytesIO(stream))

    def find_class(self, module: str, name: str) -> Any:
        """Stand-ins of our own. Each is new, since a pickle may set attributes on what it is given."""
        stand_ins: dict[str, Callable[..., Any]] = {
            "torch._utils._rebuild_tensor_v2": lambda *parts: self._tensor(*parts[:4]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, parts, __: rebuild(*parts),
            "torch.Tensor": lambda: None,
            "collections.OrderedDict": lambda: OrderedDict(),
            "builtins.set": lambda _: None,
            "__builtin__.set": lambda _: None,
        }
        if module == "torch" and name.endswith("Storage"):
            return int(_STORAGES[name.removesuffix("Storage")])
        return stand_ins[f"{module}.{name}"]

    def persistent_load(self, pid: Any) -> Any:
        return pid[1], pid[2]

    def _tensor(self, storage: tuple[int, str], offset: int, sizes: Any, strides: Any) -> Callable[[], Array]:
        """A function, which a pickle cannot fill with state of its own as it could an array."""
        data = locate(self.file, self.members[f"data/{storage[1]}"], self.outer)
        tensor = strided(data, DType(storage[0]), [*sizes], [*strides], offset, "a sample input")
        self.room -= tensor.nbytes
        if self.room < 0:
            raise MemoryError
        array = tensor.array()
        return lambda: array


def _leaves(tree: Any) -> Iterator[Any]:
    pending = [tree]
    for _ in range(_MAX_PARTS):
        if not pending:
            return
        part = pending.pop()
        if isinstance(part, dict | list | tuple):
            pending += reversed([*part.values()] if isinstance(part, dict) else part)
        else:
            yield part() if callable(part) else part
    raise RecursionError
