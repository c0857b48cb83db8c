"""Replaces functions in the C libraries that componentize-py links into the guest, which come already compiled.

`patches/NAME.wat` is for the core module of that name. Each function in it takes the place of the module's own of the
same name, which it can call as `$original.NAME`, or else is added. A line `;; expect FUNCTION: HEX` states code that
a function must hold, so that a library whose structures have moved stops the build and corrupts nothing.
"""

import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import wasmtime

_PATCHES = Path(__file__).with_name("patches")
_HEADER_BYTES = 8
_CORE_MODULE = 1  # a section of a component
_CUSTOM, _TYPES, _FUNCTIONS, _CODE = 0, 1, 3, 10  # sections of a module
_MODULE_NAME, _FUNCTION_NAMES = 0, 1  # parts of the custom section "name"
_NAME_SECTION = b"\x04name"


def patch(component: bytes, constants: Mapping[str, int]) -> bytes:
    """`constants` are the values for each `i32.const $NAME` in the patches."""
    waiting = {path.stem: path.read_text() for path in _PATCHES.glob("*.wat")}
    sections = []
    for kind, data in _sections(component[_HEADER_BYTES:]):
        if kind == _CORE_MODULE and (module := _Module(data)).name in waiting:
            data = module.patched(waiting.pop(module.name), constants)
        sections.append((kind, data))
    if waiting:
        raise _unknown_library(f"there is no {', '.join(waiting)}")
    return component[:_HEADER_BYTES] + _join(sections)


class _Module:
    def __init__(self, binary: bytes) -> None:
        self._header = binary[:_HEADER_BYTES]
        self._sections = list(_sections(binary[_HEADER_BYTES:]))
        names = (data for kind, data in self._sections if kind == _CUSTOM and data.startswith(_NAME_SECTION))
        self._names = dict(_sections(next(names, b"").removeprefix(_NAME_SECTION)))
        self.name = _sized(io.BytesIO(self._names.get(_MODULE_NAME, b"\0"))).decode()

    def patched(self, text: str, constants: Mapping[str, int]) -> bytes:
        count, names = _vector(self._names[_FUNCTION_NAMES])
        # A name that is both imported and defined means the definition, which comes later.
        indices = {name: index for index, name in ((_number(names), _sized(names).decode()) for _ in range(count))}
        bodies = self._bodies()
        end = max(indices.values()) + 1
        imported = end - len(bodies)
        for name, code in re.findall(r"^;; expect (\w+): (.+)$", text, re.MULTILINE):
            if name not in indices or bytes.fromhex(code) not in bodies[indices[name] - imported]:
                raise _unknown_library(f"{name} in {self.name} has changed")

        added = {name: end + at for at, name in enumerate(re.findall(r"\(func \$(\w+)", text))}
        replaced = added.keys() & indices.keys()
        known = {**added, **indices, **{f"original.{name}": added[name] for name in replaced}, **constants}
        try:
            text = re.sub(r"\b(call|i32\.const) \$([\w.]+)", lambda use: f"{use[1]} {known[use[2]]}", text)
        except KeyError as error:
            raise _unknown_library(f"{self.name} has no {error}") from None
        addition = _Module(bytes(wasmtime.wat2wasm(text)))
        bodies += addition._bodies()
        for name in replaced:  # every caller and table goes on using the old index
            old, new = indices[name] - imported, added[name] - imported
            bodies[old], bodies[new] = bodies[new], bodies[old]
        return self._with(addition, bodies)

    def _with(self, addition: "_Module", bodies: list[bytes]) -> bytes:
        old_count, old_types = self._vector(_TYPES)
        new_count, new_types = addition._vector(_TYPES)
        count, new_functions = addition._vector(_FUNCTIONS)
        signatures = b"".join(_encode(old_count + _number(new_functions)) for _ in range(count))
        changed = {
            _TYPES: _encode(old_count + new_count) + old_types.read() + new_types.read(),
            _FUNCTIONS: _encode(len(bodies)) + self._vector(_FUNCTIONS)[1].read() + signatures,
            _CODE: _encode(len(bodies)) + b"".join(_encode(len(body)) + body for body in bodies),
        }
        return self._header + _join([(kind, changed.get(kind, data)) for kind, data in self._sections])

    def _vector(self, kind: int) -> tuple[int, io.BytesIO]:
        return _vector(dict(self._sections)[kind])

    def _bodies(self) -> list[bytes]:
        count, code = self._vector(_CODE)
        return [_sized(code) for _ in range(count)]


def _unknown_library(why: str) -> RuntimeError:
    return RuntimeError(f"cannot adapt this componentize-py's CPython ({why}); install componentize-py 0.25.1")


def _sections(data: bytes) -> Iterator[tuple[int, bytes]]:
    stream = io.BytesIO(data)
    while kind := stream.read(1):
        yield kind[0], _sized(stream)


def _join(sections: list[tuple[int, bytes]]) -> bytes:
    return b"".join(bytes([kind]) + _encode(len(data)) + data for kind, data in sections)


def _vector(data: bytes) -> tuple[int, io.BytesIO]:
    """How many items there are, and a stream of them."""
    stream = io.BytesIO(data)
    return _number(stream), stream


def _sized(stream: io.BytesIO) -> bytes:
    return stream.read(_number(stream))


def _number(stream: io.BytesIO) -> int:
    """Unsigned LEB128."""
    low = stream.read(1)[0]
    return low if low < 0x80 else low & 0x7F | _number(stream) << 7


def _encode(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _encode(number >> 7)
