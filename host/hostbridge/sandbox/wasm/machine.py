"""The guest as wasmtime runs it: loaded once per template, instantiated once per Run."""

import ctypes
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import wasmtime
from wasmtime import _ffi as ffi
from wasmtime.component import Component, Linker

from . import artifact
from .engine import new_config
from .memory import Memory

# The guest's imports and exports go through wasmtime's C API. Its Python wrapper looks up the function's
# type on every call, which costs more than the rest of a host call does.
_STRING = ffi.WASMTIME_COMPONENT_STRING.value
_NO_FINALIZER = ctypes.CFUNCTYPE(None, ctypes.c_void_p)()


class _StringValue(ctypes.Structure):
    """A `wasmtime_component_val_t` that holds a string, flattened."""

    _fields_ = (("kind", ctypes.c_uint8), ("size", ctypes.c_size_t), ("data", ctypes.c_void_p))


_new_string = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)(("wasm_byte_vec_new", ffi.dll))
_Import = ctypes.CFUNCTYPE(ctypes.c_size_t, *[ctypes.c_void_p] * 7)


def _read(value: _StringValue) -> bytes:
    return ctypes.string_at(value.data or 0, value.size).decode().encode("latin-1", "replace")


def _write(value: _StringValue, packet: bytes) -> None:
    """Whoever gets the value frees the string."""
    text = packet.decode("latin-1").encode()
    value.kind = _STRING
    _new_string(ctypes.addressof(value) + _StringValue.size.offset, len(text), text)


class Machine:
    """`send` and `receive` are the guest's way to the host. They must not raise, since no C caller would notice."""

    send: Callable[[bytes], None]
    receive: Callable[[float], bytes]

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.root = str(folder / artifact.ROOT)
        self.image = str(folder / artifact.IMAGE)
        self.memory = Memory()
        self.engine = wasmtime.Engine(new_config(self.memory))
        self.component = Component.deserialize_file(self.engine, str(folder / artifact.COMPILED))
        self.exports = {name: self.component.get_export_index(name) for name in ("warm", "execute")}
        self.linker = Linker(self.engine)
        self.linker.add_wasip2()
        self.cpu_origin_ns = 0
        self._imports = {
            b"send": _Import(self._send),
            b"receive": _Import(self._receive),
            b"cpu-time": _Import(self._cpu_time),
        }
        with self.linker.root() as root:
            for name, function in self._imports.items():
                callback: Any = ctypes.cast(function, ffi.wasmtime_component_func_callback_t)
                if error := ffi.wasmtime_component_linker_instance_add_func(
                    root.ptr(), name, len(name), callback, None, _NO_FINALIZER
                ):
                    raise wasmtime.WasmtimeError._from_ptr(error)

    def packages_image(self, with_workspace: bool, memory_bytes: int) -> str | None:
        """The memory of a guest that has imported its packages, unless that would leave a Run too little."""
        image = self.folder / artifact.IMAGES[with_workspace]
        return str(image) if image.exists() and image.stat().st_size <= memory_bytes // 2 else None

    def _send(self, data: int, context: int, kind: int, arguments: int, *rest: int) -> int:
        self.send(_read(_StringValue.from_address(arguments)))
        return 0

    def _receive(self, data: int, context: int, kind: int, arguments: int, count: int, results: int, _: int) -> int:
        seconds = ctypes.c_double.from_address(arguments + _StringValue.size.offset).value
        _write(_StringValue.from_address(results), self.receive(seconds))
        return 0

    def _cpu_time(self, data: int, context: int, kind: int, arguments: int, count: int, results: int, _: int) -> int:
        _StringValue.from_address(results).kind = ffi.WASMTIME_COMPONENT_U64.value
        used = time.thread_time_ns() - self.cpu_origin_ns
        ctypes.c_uint64.from_address(results + _StringValue.size.offset).value = used
        return 0


def load(cache: Path, packages: Sequence[str], report: Callable[[str], None]) -> tuple[Machine, str]:
    """The guest and its artifact's hash. It is built first, if need be."""
    folder, sha256 = artifact.ensure(cache, packages, report)
    try:
        return Machine(folder), sha256
    except wasmtime.WasmtimeError:  # intact, but compiled for another kind of processor
        (folder / artifact.MANIFEST).unlink(missing_ok=True)
        folder, sha256 = artifact.ensure(cache, packages, report)
        return Machine(folder), sha256


class Instance:
    """One fresh guest. It has no environment, stdin or network, and only these folders."""

    def __init__(
        self, machine: Machine, memory_bytes: int, folders: Mapping[str, str], image: str | None = None
    ) -> None:
        self.restored = machine.memory.renew(image or machine.image)
        if machine.memory.size > memory_bytes:
            raise wasmtime.WasmtimeError("its image is larger than sandbox.memory_mb")
        machine.cpu_origin_ns = time.thread_time_ns()  # unlike the process's, exact under a CPU timer
        self._memory = machine.memory
        wasi = wasmtime.WasiConfig()
        wasi.argv = ["<sandbox>"]
        wasi.inherit_stdout()
        wasi.inherit_stderr()
        wasi.preopen_dir(machine.root, "/", fs_mutable=False)
        for name, folder in folders.items():
            wasi.preopen_dir(folder, name)
        self._store = store = wasmtime.Store(machine.engine)
        store.set_wasi(wasi)
        store.set_limits(memory_size=memory_bytes)
        self._instance = instance = machine.linker.instantiate(store, machine.component)
        self._exports: dict[str, Any] = {
            name: instance.get_func(store, index or name) for name, index in machine.exports.items()
        }
        self._values = (ffi.wasmtime_component_val_t * 1)(), (ffi.wasmtime_component_val_t * 1)()
        self._packet, self._returned = (_StringValue.from_address(ctypes.addressof(value)) for value in self._values)

    def to_image(self) -> memoryview:
        """Its memory, fit for other guests to start from. The handles in it would mean nothing to them."""
        drop_handles: Any = self._instance.get_func(self._store, "drop-handles")
        drop_handles(self._store)
        return self._memory.contents()

    def warm(self, folder: str) -> None:
        self._call("warm", folder.encode(), result_count=0)

    def execute(self, packet: bytes) -> bytes:
        self._call("execute", packet, result_count=1)
        returned = _read(self._returned)
        ffi.wasmtime_component_val_delete(self._values[1])
        return returned

    def close(self) -> None:
        self._store.close()

    def _call(self, export: str, argument: bytes, result_count: int) -> None:
        arguments, results = self._values
        _write(self._packet, argument)
        function = ctypes.byref(self._exports[export]._func)
        error = ffi.wasmtime_component_func_call(function, self._store._context(), arguments, 1, results, result_count)
        ffi.wasmtime_component_val_delete(arguments)
        if error:
            raise wasmtime.WasmtimeError._from_ptr(error)
