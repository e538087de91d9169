"""Reads a .tflite file. It is a FlatBuffer, whose tables number their fields in the order of the format's schema."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from convgen.graph.network import Array
from convgen.importers.layer_specs import Unsupported

_TYPES = {0: "<f4", 1: "<f2", 2: "<i4", 3: "u1", 4: "<i8", 6: "?", 7: "<i2", 9: "i1", 10: "<f8"}
_OPERATORS = """
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE EMBEDDING_LOOKUP FLOOR
    FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOGISTIC
    LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH
    SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER
    BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE
    BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM
    ARG_MAX MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE
    TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK
    LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL
    FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL
    REVERSE_V2 ADD_N GATHER_ND COS WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND
    HARD_SWISH IF WHILE NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM
    BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG REAL COMPLEX_ABS
    HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE
    ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU
    DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2
    UNSORTED_SEGMENT_MIN SIGN
""".split()  # noqa: SIM905
DAMAGE = (struct.error, ValueError, IndexError, OverflowError)


@dataclass(frozen=True)
class Table:
    """With no position it is absent, and every field has its default."""

    content: bytes
    position: int | None = None

    def _read(self, code: str, at: int) -> Any:
        if at < 0:
            raise ValueError("an offset leads out of the file")
        return struct.unpack_from(f"<{code}", self.content, at)[0]

    def _field(self, number: int) -> int | None:
        if self.position is None:
            return None
        fields = self.position - self._read("i", self.position)
        offset = self._read("H", fields + 4 + 2 * number) if 4 + 2 * number < self._read("H", fields) else 0
        return self.position + offset if offset else None

    def _target(self, at: int | None) -> int | None:
        return None if at is None else at + self._read("I", at)

    def number(self, field: int, code: str = "i", default: float = 0) -> Any:
        return default if (at := self._field(field)) is None else self._read(code, at)

    def array(self, field: int, dtype: str) -> Array:
        if (at := self._target(self._field(field))) is None:
            return np.zeros(0, dtype)
        return np.frombuffer(self.content, dtype, self._read("I", at), at + 4)

    def text(self, field: int) -> str:
        return self.array(field, "u1").tobytes().decode(errors="replace")

    def table(self, field: int) -> Table:
        return Table(self.content, self._target(self._field(field)))

    def tables(self, field: int) -> list[Table]:
        first = (self._target(self._field(field)) or 0) + 4
        return [Table(self.content, self._target(first + 4 * i)) for i in range(len(self.array(field, "<u4")))]


@dataclass(eq=False)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    values: Array | None  # of a constant, as real numbers if it is quantised
    scale: Array  # empty unless it is quantised
    zero_point: Array


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: Table


def read(content: bytes) -> tuple[list[Tensor], list[Operator], list[Tensor]]:
    """The main graph's inputs, operators and outputs. A damaged file raises one of `DAMAGE`."""
    if content[4:8] != b"TFL3":
        raise ValueError("it lacks the format's signature")
    model = Table(content, struct.unpack_from("<I", content)[0])
    graph, buffers, names = model.tables(2)[0], model.tables(4), [*map(_operator_name, model.tables(1))]
    tensors = [_tensor(table, buffers) for table in graph.tables(0)]

    def listed(table: Table, field: int) -> list[Tensor]:
        return [tensors[number] for number in table.array(field, "<u4").tolist()]

    operators = []
    for each in graph.tables(3):
        inputs = [tensors[number] if number >= 0 else None for number in each.array(1, "<i4").tolist()]
        operators.append(Operator(names[each.number(0, "I")], inputs, listed(each, 2), each.table(4)))
    return listed(graph, 1), operators, listed(graph, 2)


def _operator_name(code: Table) -> str:
    number = max(code.number(0, "b"), code.number(3))  # the first is from when a byte was enough
    return code.text(1) or (_OPERATORS[number] if number < len(_OPERATORS) else f"OPERATOR_{number}")


def _tensor(table: Table, buffers: list[Table]) -> Tensor:
    name, shape, quantization = table.text(3), tuple(table.array(0, "<i4").tolist()), table.table(4)
    if table.number(1, "b") not in _TYPES or table.table(6).position is not None:
        raise Unsupported(f'its tensor "{name}" is sparse, or has another type than floats and whole bytes')
    dtype, buffer = np.dtype(_TYPES[table.number(1, "b")]), buffers[table.number(2, "I")]
    scale, zero_point = quantization.array(2, "<f4")[: None if dtype.kind != "f" else 0], quantization.array(3, "<i8")
    zero_point = zero_point if len(zero_point) else np.zeros(len(scale), np.int64)
    raw = buffer.array(0, "u1").tobytes() or table.content[buffer.number(1, "Q") :][: buffer.number(2, "Q")]
    values = np.frombuffer(raw, dtype).reshape(shape) if raw else None
    if values is not None and len(scale):
        along = (-1, *[1] * (len(shape) - 1 - quantization.number(6))) if len(scale) > 1 else ()
        values = (values - zero_point.reshape(along)) * scale.astype(float).reshape(along)
    if values is not None:
        values = values.astype(np.float32 if values.dtype.kind == "f" else np.int64)
    return Tensor(name, shape, dtype, values, scale, zero_point)
