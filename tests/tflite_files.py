"""Writes small .tflite files. Fields go by their numbers in the format's schema."""

import flatbuffers
import numpy as np

_TYPES = {"float32": 0, "float16": 1, "int32": 2, "uint8": 3, "bool": 6, "int16": 7, "int8": 9}
_CODES = {"ADD": 0, "AVERAGE_POOL_2D": 1, "CONCATENATION": 2, "CONV_2D": 3, "DEPTHWISE_CONV_2D": 4, "DEQUANTIZE": 6}
_CODES |= {"FULLY_CONNECTED": 9, "LOGISTIC": 14, "LSTM": 16, "MAX_POOL_2D": 17, "MUL": 18, "RESHAPE": 22}
_CODES |= {"RESIZE_BILINEAR": 23, "SOFTMAX": 25, "PAD": 34, "MEAN": 40, "STRIDED_SLICE": 45, "TRANSPOSE_CONV": 67}
_CODES |= {"RESIZE_NEAREST_NEIGHBOR": 97, "QUANTIZE": 114, "HARD_SWISH": 117}
_CODES |= {"TRANSPOSE": 39, "SPLIT": 49, "ARG_MAX": 56, "RSQRT": 76, "PACK": 83, "UNPACK": 88, "SPACE_TO_DEPTH": 26}
_CODES |= {"SQUARE": 92, "SQUARED_DIFFERENCE": 99, "SPLIT_V": 102, "ADD_N": 106, "L2_NORMALIZATION": 11, "CAST": 53}
_CODES |= {"GATHER": 36, "TILE": 69, "CONV_3D": 132, "GREATER": 61, "SELECT_V2": 123}
_OPTIONS = {"CONV_2D": 1, "DEPTHWISE_CONV_2D": 2, "AVERAGE_POOL_2D": 5, "MAX_POOL_2D": 5, "FULLY_CONNECTED": 8}
_OPTIONS |= {"SOFTMAX": 9, "CONCATENATION": 10, "ADD": 11, "RESIZE_BILINEAR": 15, "MUL": 21, "MEAN": 27}
_OPTIONS |= {"STRIDED_SLICE": 32, "TRANSPOSE_CONV": 49, "RESIZE_NEAREST_NEIGHBOR": 74}
_OPTIONS |= {"SPACE_TO_DEPTH": 19, "GATHER": 23, "PACK": 59, "UNPACK": 64, "CONV_3D": 106}
byte = np.int8


def _written(builder, value):
    """A dict is a table, and a list a vector of tables."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        offsets = [_written(builder, each) for each in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    numbers = {int: builder.PrependInt32Slot, float: builder.PrependFloat32Slot, byte: builder.PrependInt8Slot}
    offsets = {field: _written(builder, each) for field, each in value.items() if type(each) not in numbers}
    builder.StartObject(max(value, default=-1) + 1)
    for field, each in value.items():
        if field in offsets:
            builder.PrependUOffsetTRelativeSlot(field, offsets[field], 0)
        else:
            numbers[type(each)](field, each, None)
    return builder.EndObject()


class Tflite:
    """The first tensor is the input, and the last operator's result the output, unless `save` is told others."""

    def __init__(self):
        self.tensors, self.buffers, self.operators = [], [{}], []

    def tensor(self, shape, dtype="float32", scale=None, zero_point=0, axis=0):
        table = {0: np.int32(shape), 1: byte(_TYPES[dtype]), 3: f"t{len(self.tensors)}"}
        if scale is not None:
            table[4] = {2: np.float32(scale).ravel(), 3: np.full(np.size(scale), zero_point, np.int64), 6: axis}
        self.tensors.append(table)
        return len(self.tensors) - 1

    def constant(self, values, **quantization):
        number = self.tensor(values.shape, values.dtype.name, **quantization)
        self.tensors[number][2] = len(self.buffers)
        self.buffers.append({0: np.frombuffer(values.tobytes(), np.uint8)})
        return number

    def add(self, name, inputs, result, *options):
        table = {0: list(_CODES).index(name), 1: np.int32(inputs), 2: np.int32(result).ravel()}
        self.operators.append(table | ({3: byte(_OPTIONS[name]), 4: dict(enumerate(options))} if options else {}))
        return result

    def save(self, path, inputs=(0,), outputs=None):
        builder, codes = flatbuffers.Builder(), [{0: byte(min(code, 127)), 2: 1, 3: code} for code in _CODES.values()]
        graph = {0: self.tensors, 1: np.int32(inputs), 2: np.int32(outputs or self.operators[-1][2]), 3: self.operators}
        builder.Finish(_written(builder, {0: 3, 1: codes, 2: [graph], 4: self.buffers}), b"TFL3")
        path.write_bytes(builder.Output())
        return path
