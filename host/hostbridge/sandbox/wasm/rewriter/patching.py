"""Replaces functions in the C libraries that componentize-py links into the guest, which come already compiled.

`patches/NAME.wat` is for the core module of that name. Each function in it takes the place of the module's own of the
same name, which it can call as `$original.NAME`, or else is added. A line `;; expect FUNCTION: HEX` states code that
a function must hold, so that a library whose structures have moved stops the build and corrupts nothing.
"""

import re
from collections.abc import Mapping
from pathlib import Path

import wasmtime

from . import binary
from .binary import CODE, FUNCTIONS, TYPES, NotUnderstoodError, Reader, entries, number

_PATCHES = Path(__file__).with_name("patches")


def patch(component: bytes, constants: Mapping[str, int]) -> bytes:
    """`constants` are the values for each `i32.const $NAME` in the patches."""
    waiting = {path.stem: path.read_text() for path in _PATCHES.glob("*.wat")}
    sections = []
    for kind, data in binary.sections(component, binary.COMPONENT):
        if kind == binary.CORE_MODULE and (module := _Module(data)).name in waiting:
            data = module.patched(waiting.pop(module.name), constants)
        sections.append((kind, data))
    if waiting:
        raise NotUnderstoodError(f"there is no {', '.join(waiting)}")
    return binary.join(binary.COMPONENT, sections)


class _Module:
    def __init__(self, data: bytes) -> None:
        self._sections = list(binary.sections(data, binary.MODULE))
        self.name, self._names = binary.names(self._sections)

    def patched(self, text: str, constants: Mapping[str, int]) -> bytes:
        # A name that is both imported and defined means the definition, which comes later.
        indices = {name: index for index, name in self._names.items()}
        bodies = self._bodies()
        end = max(indices.values()) + 1
        imported = end - len(bodies)
        for name, code in re.findall(r"^;; expect (\w+): (.+)$", text, re.MULTILINE):
            if name not in indices or bytes.fromhex(code) not in bodies[indices[name] - imported]:
                raise NotUnderstoodError(f"{name} in {self.name} has changed")

        added = {name: end + at for at, name in enumerate(re.findall(r"\(func \$(\w+)", text))}
        replaced = added.keys() & indices.keys()
        known = {**added, **indices, **{f"original.{name}": added[name] for name in replaced}, **constants}
        try:
            text = re.sub(r"\b(call|i32\.const) \$([\w.]+)", lambda use: f"{use[1]} {known[use[2]]}", text)
        except KeyError as error:
            raise NotUnderstoodError(f"{self.name} has no {error}") from None
        addition = _Module(bytes(wasmtime.wat2wasm(text)))
        bodies += addition._bodies()
        for name in replaced:  # every caller and table goes on using the old index
            old, new = indices[name] - imported, added[name] - imported
            bodies[old], bodies[new] = bodies[new], bodies[old]
        return self._with(addition, bodies)

    def _with(self, addition: "_Module", bodies: list[bytes]) -> bytes:
        old_types, new_types = Reader(self._section(TYPES)), Reader(addition._section(TYPES))
        old_count = old_types.number()
        signatures = [entry.number() for entry in entries(self._section(FUNCTIONS))]
        signatures += [old_count + entry.number() for entry in entries(addition._section(FUNCTIONS))]
        changed = {
            TYPES: number(old_count + new_types.number()) + old_types.rest() + new_types.rest(),
            FUNCTIONS: binary.vector(map(number, signatures)),
            CODE: binary.vector(map(binary.sized, bodies)),
        }
        return binary.join(binary.MODULE, [(kind, changed.get(kind, data)) for kind, data in self._sections])

    def _section(self, kind: int) -> bytes:
        return dict(self._sections)[kind]

    def _bodies(self) -> list[bytes]:
        return [entry.sized() for entry in entries(self._section(CODE))]
