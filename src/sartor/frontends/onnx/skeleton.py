"""Reads a large ONNX file without the contents of its large tensors, which protobuf would copy.

It walks protobuf's wire format just far enough to find each large `raw_data`, and leaves a note of
its place in the file instead. Whatever it does not understand is passed on for protobuf to judge.
"""

from __future__ import annotations

from sartor.frontends.importer.nodes import LEFT_IN_FILE
from sartor.frontends.onnx.messages import proto
from sartor.support.file_contents import FileContents

# The key of the entry in a tensor's `external_data` that holds an offset and a length, in decimal.
PLACE_KEY = "sartor.raw_data"

# The fields that lead from each kind of message to tensors, by their numbers in onnx.proto.
_INNER_MESSAGES: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
_RAW_DATA = 9
_VARINT, _DELIMITED = 0, 2  # wire types
_FIXED_BYTES = {1: 8, 5: 4}  # of the other wire types
_MOST_VARINT_BYTES = 10
_MOST_DEPTH = 100  # beyond which protobuf refuses a file
_WINDOW_BYTES = 2**14


def skeleton(contents: FileContents) -> bytes:
    """Returns the serialized model, with a `PLACE_KEY` entry in place of each large `raw_data`."""
    return _Walker(contents).message("model", 0, contents.nbytes, 0)


class _Walker:
    def __init__(self, contents: FileContents) -> None:
        self._contents = contents
        self._window, self._window_start = b"", 0

    def message(self, kind: str, start: int, end: int, depth: int) -> bytes:
        pieces, copied, at = [], start, start  # `copied` is where the pieces have got to
        while at < end and depth < _MOST_DEPTH and (field := self._field(at, end)):
            tag, first, after = field
            number, inner = tag >> 3, _INNER_MESSAGES[kind].get(tag >> 3)
            is_raw_data = kind == "tensor" and number == _RAW_DATA
            if after - first >= LEFT_IN_FILE and (inner or is_raw_data):
                pieces.append(self._bytes(copied, at))
                if inner:
                    body = self.message(inner, first, after, depth + 1)
                    pieces += [_encoded(tag), _encoded(len(body)), body]
                else:
                    note = proto.TensorProto(raw_data=b"")
                    note.external_data.add(key=PLACE_KEY, value=f"{first} {after - first}")
                    pieces.append(note.SerializeToString())
                copied = after
            at = after
        return b"".join([*pieces, self._bytes(copied, end)])

    def _field(self, at: int, end: int) -> tuple[int, int, int] | None:
        """Returns a field's tag, and where its payload starts and ends, or None if it is odd."""
        if (found := self._varint(at)) is None:
            return None
        tag, first = found
        if (wire_type := tag & 7) in _FIXED_BYTES:
            after = first + _FIXED_BYTES[wire_type]
        elif wire_type not in (_VARINT, _DELIMITED) or (found := self._varint(first)) is None:
            return None
        else:
            number, after = found
            if wire_type == _DELIMITED:
                first, after = after, after + number
        return (tag, first, after) if after <= end else None

    def _varint(self, at: int) -> tuple[int, int] | None:
        """Returns the number at this offset, and the offset after it."""
        if at + _MOST_VARINT_BYTES > self._window_start + len(self._window):
            end = min(at + _WINDOW_BYTES, self._contents.nbytes)
            self._window, self._window_start = self._bytes(at, end), at
        number, first = 0, at - self._window_start
        for count, byte in enumerate(self._window[first : first + _MOST_VARINT_BYTES]):
            number |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                return number, at + count + 1
        return None

    def _bytes(self, start: int, end: int) -> bytes:
        return self._contents.read(start, end - start).tobytes() if start < end else b""


def _encoded(number: int) -> bytes:
    """Returns a number as a varint."""
    *low, high = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([*(each | 0x80 for each in low), high])
