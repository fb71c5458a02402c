"""Element types, numbered as ONNX numbers them."""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class DType(IntEnum):
    """An element type. Its lower-case name is the one that numpy and ml_dtypes use."""

    UNKNOWN = 0
    FLOAT32 = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    STRING = 8
    BOOL = 9
    FLOAT16 = 10
    FLOAT64 = 11
    UINT32 = 12
    UINT64 = 13
    COMPLEX64 = 14
    COMPLEX128 = 15
    BFLOAT16 = 16
    FLOAT8_E4M3FN = 17
    FLOAT8_E4M3FNUZ = 18
    FLOAT8_E5M2 = 19
    FLOAT8_E5M2FNUZ = 20
    UINT4 = 21
    INT4 = 22
    FLOAT4_E2M1FN = 23
    FLOAT8_E8M0FNU = 24
    UINT2 = 25
    INT2 = 26
    FLOAT6_E2M3FN = 27
    FLOAT6_E3M2FN = 28

    def __str__(self) -> str:
        return self.name.lower()

    @property
    def bits(self) -> int:
        """The width of one stored element; 0 for strings."""
        return _BITS[self]

    @property
    def numpy(self) -> np.dtype[Any]:
        if self in _NUMPY:
            return _NUMPY[self]
        import ml_dtypes  # takes a second, so only models with such types pay for it

        found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, str(self)))
        return found

    @staticmethod
    def of(array: Array) -> "DType":
        return _FROM_NUMPY.get(array.dtype) or (
            DType.STRING if array.dtype.kind in "SUO" else DType[array.dtype.name.upper()]
        )

    @staticmethod
    def from_code(code: int) -> "DType":
        """UNKNOWN for a type newer than this table."""
        return _BY_CODE.get(code, DType.UNKNOWN)


HALVES = frozenset({DType.FLOAT16, DType.BFLOAT16})
FLOATS = HALVES | {DType.FLOAT32, DType.FLOAT64}
SIGNED = frozenset({DType.INT8, DType.INT16, DType.INT32, DType.INT64})
UNSIGNED = frozenset({DType.UINT8, DType.UINT16, DType.UINT32, DType.UINT64})
INTEGERS = SIGNED | UNSIGNED
COMPLEX = frozenset({DType.COMPLEX64, DType.COMPLEX128})
#: The types that numpy has without ml_dtypes.
NATIVE = (FLOATS - {DType.BFLOAT16}) | INTEGERS | COMPLEX | {DType.BOOL, DType.STRING}

#: The largest finite value of each float type.
LARGEST = {
    DType.FLOAT16: 65504.0,
    DType.BFLOAT16: float.fromhex("0x1.fep127"),
    DType.FLOAT32: float.fromhex("0x1.fffffep127"),
    DType.FLOAT64: float.fromhex("0x1.fffffffffffffp1023"),
}
#: The binary digits of each float type, the hidden one included.
PRECISION = {DType.FLOAT16: 11, DType.BFLOAT16: 8, DType.FLOAT32: 24, DType.FLOAT64: 53}

_BY_CODE = {int(t): t for t in DType}
_NUMPY = {t: np.dtype(object if t is DType.STRING else str(t)) for t in NATIVE}
_FROM_NUMPY = {n: t for t, n in _NUMPY.items()}
_BITS = {t: int("".join(filter(str.isdigit, t.name.split("_")[0])) or 0) for t in DType} | {DType.BOOL: 8}
