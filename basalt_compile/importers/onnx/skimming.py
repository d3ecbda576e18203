"""Parsing a model's file without its large tensors, which protobuf would copy twice on their way into arrays."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, BinaryIO

import onnx

LARGE_FIELD = 1 << 15  # bytes
_VARINT, _SIZED = 0, 2  # protobuf's wire types; the others have a fixed width
_WIDTHS = {1: 8, 5: 4}
_MOST_VARINT_BYTES = 10
# The fields that lead to the data of a weight or of a `Constant`.
_ROUTES: dict[type, dict[int, str]] = {
    onnx.ModelProto: {onnx.ModelProto.GRAPH_FIELD_NUMBER: "graph"},
    onnx.GraphProto: {
        onnx.GraphProto.INITIALIZER_FIELD_NUMBER: "initializer",
        onnx.GraphProto.NODE_FIELD_NUMBER: "node",
    },
    onnx.NodeProto: {onnx.NodeProto.ATTRIBUTE_FIELD_NUMBER: "attribute"},
    onnx.AttributeProto: {onnx.AttributeProto.T_FIELD_NUMBER: "t"},
    onnx.TensorProto: {onnx.TensorProto.RAW_DATA_FIELD_NUMBER: "raw_data"},
}


def _varint(file: BinaryIO) -> int:
    """Seven bits from each byte, the lowest first. One that is cut short is left for protobuf to refuse."""
    value = 0
    for shift in range(0, 7 * _MOST_VARINT_BYTES, 7):
        byte = int.from_bytes(file.read(1))
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value


def _large_fields(file: BinaryIO, start: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """The number of each, and where its key starts, its value starts, and it ends. It stops at any damage."""
    while file.seek(start) < end:
        number, kind = divmod(_varint(file), 8)
        if not number or kind not in (_VARINT, _SIZED, *_WIDTHS):
            return
        length = _WIDTHS.get(kind) or _varint(file) * (kind == _SIZED)
        if (value := file.tell()) + length > end:
            return
        if length >= LARGE_FIELD:
            yield number, start, value, value + length
        start = value + length


def merge(message: Any, file: BinaryIO, start: int, end: int, location: str) -> None:
    """Parse a range of a file into a message. A large tensor's data becomes external data, in the file `location`."""

    def merge_up_to(stop: int) -> None:
        file.seek(start)
        message.MergeFromString(file.read(stop - start))

    place = None
    for number, key, value, after in _large_fields(file, start, end):
        if name := _ROUTES[type(message)].get(number):
            merge_up_to(key)
            start, field = after, getattr(message, name)
            if name == "raw_data":
                place = {"location": location, "offset": value, "length": after - value}
            else:
                merge(field.add() if hasattr(field, "add") else field, file, value, after, location)
    merge_up_to(end)
    if place and message.data_location != onnx.TensorProto.EXTERNAL:
        message.data_location = onnx.TensorProto.EXTERNAL
        for what, where in place.items():
            message.external_data.add(key=what, value=str(where))
