"""Index the variables of a MATLAB 5 to 7 file, and validate them before SciPy reads them.

SciPy allocates whatever size an element declares and crashes on an unknown type tag. It therefore
receives only validated in-memory files of one array each.
"""

import dataclasses
import io
import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import scipy.io

from pycsx.io.limits import FileError, check_decoded_size

_FILE_HEADER_BYTES, _SUBSYSTEM_POINTER_OFFSET, _MAX_ARRAY_HEADER_BYTES = 128, 116, 4096
_TAG_BYTES, _MATRIX, _COMPRESSED, _LOGICAL_FLAG = 8, 14, 15, 0x200
_COMPLEX_FLAG = 0x800
_NUMERIC_TYPES = dict(enumerate(["i1", "u1", "i2", "u2", "i4", "u4", "f4"], 1))
_NUMERIC_TYPES |= {9: "f8", 12: "i8", 13: "u8"}
_VALUE_TYPES = {*_NUMERIC_TYPES, 16, 17, 18}
INTEGER_CLASSES = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
_CLASSES = ["cell", "struct", "object", "char", "sparse", "double", "single", *INTEGER_CLASSES]
_CLASS_NAMES = dict(enumerate([*_CLASSES, "function", "opaque"], 1))


@dataclasses.dataclass(frozen=True)
class Variable:
    """A top-level variable, at `offset` in the file, or a struct field, held in `payload`."""

    name: str
    class_name: str
    shape: tuple[int, ...]
    offset: int = 0
    payload: memoryview | None = None


class MatFile:
    """The top-level `variables` of a file. The unnamed one holds the data of MATLAB objects."""

    def __init__(self, path: Path) -> None:
        self._path, self._size, self.variables = path, path.stat().st_size, list[Variable]()
        with path.open("rb") as file:
            self._header = file.read(_FILE_HEADER_BYTES)
            self.byte_order = "<" if self._header.endswith(b"IM") else ">"
            self._tag = struct.Struct(f"{self.byte_order}II")
            while (offset := file.tell()) < self._size:
                element_type, size = self._tag.unpack(file.read(_TAG_BYTES))
                if file.tell() + size > self._size:
                    raise FileError("it is truncated: shorter than its header declares")
                start = file.read(min(size, _MAX_ARRAY_HEADER_BYTES))
                if element_type == _COMPRESSED:
                    start = zlib.decompressobj().decompress(start, _MAX_ARRAY_HEADER_BYTES)
                    start = start[_TAG_BYTES:]
                self.variables.append(Variable(*self._parse_header(memoryview(start)), offset))
                file.seek(offset + _TAG_BYTES + size)

    def iter_fields(self, variable: Variable) -> Iterator[Variable]:
        """Yield the fields of a struct recursively, named `s.x`, or `s(2).x` in a struct array."""
        _, _, _, width, names, *values = (
            content for _, content in self._iter_elements(self._read_payload(variable))
        )
        name_width = struct.unpack(f"{self.byte_order}i", width)[0]
        keys = np.frombuffer(names, f"S{name_width}").tolist() if names else []
        for index, payload in enumerate(values):
            position, key_index = divmod(index, len(keys))
            subscript = f"({position + 1})" if len(values) > len(keys) else ""
            name = f"{variable.name}{subscript}.{keys[key_index].split(b'\0')[0].decode('latin1')}"
            if payload:  # an empty field has no header
                yield (field := Variable(name, *self._parse_header(payload)[1:], payload=payload))
                if field.class_name == "struct":
                    yield from self.iter_fields(field)

    def load(self, variable: Variable) -> Any:
        """Return the value of a numeric, sparse or character array."""
        elements = list(self._iter_elements(self._read_payload(variable)))
        if any(element_type not in _VALUE_TYPES for element_type, _ in elements):
            raise ValueError(f"{variable.name} has an element of unknown type")
        if variable.class_name == "char":  # SciPy allocates the shape even if there are no values
            check_decoded_size(self._size, math.prod(variable.shape))
        elif (array := self._view_real_array(variable, elements)) is not None:
            return array
        elements[2] = 1, memoryview(b"x")  # a field has no name
        parts = [
            part
            for element_type, content in elements
            for part in (
                self._tag.pack(element_type, len(content)),
                content,
                bytes(-len(content) % 8),
            )
        ]
        tag = self._tag.pack(_MATRIX, sum(map(len, parts)))
        file = io.BytesIO(b"".join([self._header, tag, *parts]))
        return scipy.io.loadmat(file, spmatrix=False)["x"]

    def copy_variable(self, variable: Variable, output: BinaryIO) -> None:
        """Append the bytes of a top-level variable to the MATLAB file `output`."""
        if not variable.name:
            position = output.tell()
            output.seek(_SUBSYSTEM_POINTER_OFFSET)
            output.write(struct.pack(f"{self.byte_order}Q", position))
            output.seek(position)
        element_type, content = self._read_element(variable.offset)
        output.writelines([self._tag.pack(element_type, len(content)), content])

    def _view_real_array(self, variable: Variable, elements: list[tuple[int, memoryview]]) -> Any:
        """Return a real, dense array without the two copies that SciPy needs, or else None."""
        is_real = not self._tag.unpack(elements[0][1])[0] & _COMPLEX_FLAG
        if variable.class_name == "sparse" or not is_real or len(elements) != 4:
            return None
        element_type, content = elements[3]
        if element_type not in _NUMERIC_TYPES or min(variable.shape, default=0) <= 0:
            return None
        values = np.frombuffer(content, self.byte_order + _NUMERIC_TYPES[element_type])
        return np.require(values.reshape(variable.shape, order="F"), requirements=["W", "A"])

    def _read_element(self, offset: int) -> tuple[int, memoryview]:
        with self._path.open("rb") as file:
            file.seek(offset)
            element_type, size = self._tag.unpack(file.read(_TAG_BYTES))
            return element_type, np.fromfile(file, np.uint8, size).data

    def _read_payload(self, variable: Variable) -> memoryview:
        if variable.payload is not None:
            return variable.payload
        element_type, content = self._read_element(variable.offset)
        if element_type == _COMPRESSED:
            decompressor = zlib.decompressobj()
            size = self._tag.unpack(decompressor.decompress(content, _TAG_BYTES))[1]
            check_decoded_size(self._size, size)
            payload = decompressor.decompress(decompressor.unconsumed_tail, size + _TAG_BYTES)
            if not decompressor.eof:
                raise ValueError("a compressed variable does not have its declared size")
            return memoryview(payload)
        return content

    def _parse_header(self, payload: memoryview) -> tuple[str, str, tuple[int, ...]]:
        """Return the name, class and shape from the first elements of an array."""
        contents = (content for _, content in self._iter_elements(payload))
        flags = self._tag.unpack(next(contents))[0]
        class_name = "logical" if flags & _LOGICAL_FLAG else _CLASS_NAMES[flags & 0xFF]
        shape = b"" if class_name == "opaque" else next(contents)
        sizes = np.frombuffer(shape, f"{self.byte_order}i4").tolist()
        return bytes(next(contents)).decode("latin1"), class_name, tuple(sizes)

    def _iter_elements(self, payload: memoryview) -> Iterator[tuple[int, memoryview]]:
        """Yield the type and content of each element."""
        offset = 0
        while offset < len(payload):
            element_type, size = self._tag.unpack_from(payload, offset)
            start = offset + _TAG_BYTES
            if element_type >> 16:  # a small element, whose content shares the 8 bytes of its tag
                element_type, size, start = element_type & 0xFFFF, element_type >> 16, offset + 4
            if start + size > len(payload):
                raise ValueError(f"an element of {size} bytes extends past its array")
            yield element_type, payload[start : start + size]
            offset = start + size + -(start + size) % 8
