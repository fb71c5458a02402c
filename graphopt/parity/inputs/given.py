"""Read the user's input sets, and fit them to the model's declared inputs."""

import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from graphopt.errors import UsageError
from graphopt.graph.dtypes import NATIVE, Array, DType
from graphopt.graph.ir import Port
from graphopt.parity.verdict import Feed

#: The most bytes that one file may hold once it is unpacked.
MAX_BYTES = 4 << 30
_UNREADABLE = (
    ValueError,
    EOFError,
    MemoryError,
    NotImplementedError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def is_optional(port: Port) -> bool:
    kind = getattr(port.source, "type", None)
    return kind is not None and bool(kind.HasField("optional_type"))


def given_feed(source: Path | Feed, ports: list[Port], positional: bool = False) -> Feed:
    """Raises `UsageError` for inputs that the model cannot take.

    Arrays that were saved without names are taken in order. With `positional`, so are any with other names.
    """
    where = str(source) if isinstance(source, Path | str) else "the given inputs"
    arrays = _read(Path(source)) if isinstance(source, Path | str) else dict(source)
    by_name = {port.name: port for port in ports}
    required = [port.name for port in ports if port.default is None and not is_optional(port)]
    in_order = positional or [*arrays] == [f"arr_{k}" for k in range(len(required))]
    if in_order and len(arrays) == len(required) and not arrays.keys() & by_name.keys():
        arrays = dict(zip(required, arrays.values(), strict=True))
    for port in ports:
        while port.item and (key := f"{port.name}[{len(arrays.get(port.name, ()))}]") in arrays:
            arrays[port.name] = [*arrays.get(port.name, ()), arrays.pop(key)]
    if missing := [name for name in required if name not in arrays]:
        raise UsageError(
            f"{where} lacks the input {missing[0]!r}: the model takes {_listed(required)}, "
            f"and it holds {_listed([*arrays])}. Save inputs with numpy.savez(file, name=array, ...)"
        )
    # A tokenizer gives more than many models take, but a misspelt override would go unnoticed.
    unknown = [name for name in arrays if name not in by_name]
    if unknown and by_name.keys() - arrays.keys():
        raise UsageError(f"{where} holds {unknown[0]!r}, which is none of the inputs {_listed([*by_name])}")
    try:
        return {name: _fitted(arrays[name], port) for name, port in by_name.items() if name in arrays}
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None


def save_feed(feed: Feed, path: Path) -> None:
    """Write an input set so that `given_feed` reads it back. A sequence's tensors are `name[0]` and so on."""
    arrays = {name: value for name, value in feed.items() if not isinstance(value, list | dict | None)}
    for name, value in feed.items():
        arrays |= {f"{name}[{k}]": item for k, item in enumerate(value)} if isinstance(value, list) else {}
    try:
        with zipfile.ZipFile(path, "w") as archive:  # numpy.savez cannot take an input called "file"
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array.astype(str) if array.dtype == object else array)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"arr_0": loaded}
        with loaded:
            if sum(member.file_size for member in loaded.zip.infolist()) > MAX_BYTES:
                raise UsageError(f"cannot read {path}: it unpacks to more than {MAX_BYTES >> 30} GiB")
            return dict(loaded)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except _UNREADABLE as error:
        cause = (
            "it holds Python objects"
            if "Object arrays" in str(error)
            else "it is no .npz file, or is damaged"
        )
        raise UsageError(
            f"cannot read {path}: {cause}; save inputs with numpy.savez(file, name=array)"
        ) from None


def _fitted(value: Any, port: Port) -> Any:
    if port.item:
        return [_converted(np.asarray(item), port.item, port.name) for item in value]
    if not port.dtype:
        return value
    array = _converted(np.asarray(value), port.dtype, port.name)
    if port.shape is None:
        return array
    fixed = [d if isinstance(d, int) and d > 0 else None for d in port.shape]
    if array.size == 1 and fixed in ([], [1]):  # a Python number for a tensor of one element, or the reverse
        return array.reshape([1] * len(fixed))
    if array.ndim != len(fixed) or any(d not in (None, n) for d, n in zip(fixed, array.shape, strict=True)):
        declared = ", ".join("?" if d is None else str(d) for d in port.shape)
        raise UsageError(f"{port.name!r} has shape {list(array.shape)}, but the model takes [{declared}]")
    return array


def _converted(array: Array, dtype: DType, name: str) -> Array:
    if array.dtype.kind == "V" and array.dtype.itemsize * 8 == dtype.bits and dtype not in NATIVE:
        array = array.view(dtype.numpy) if array.dtype.isbuiltin != 2 else array  # how numpy saves bfloat16
    elif (array.dtype.kind in "OSU") != (dtype is DType.STRING) or array.dtype.kind in "VMm":
        raise UsageError(f"{name!r} holds {array.dtype.name}, but the model takes {dtype}")
    if dtype is DType.STRING:
        return (np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array).astype(object)
    if array.dtype.kind == "c" and not dtype.name.startswith("COMPLEX"):
        raise UsageError(f"{name!r} is complex, but the model takes {dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype.numpy if dtype in NATIVE else np.float32, order="C", copy=False)
        kept = converted == array if converted.dtype.kind in "biu" else np.isinf(converted) == np.isinf(array)
    if not np.all(kept):
        raise UsageError(f"{name!r} holds {array[~kept].flat[0]}, which the model's {dtype} cannot represent")
    return converted


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:8])) + ", ..." * (len(names) > 8) or "nothing"
