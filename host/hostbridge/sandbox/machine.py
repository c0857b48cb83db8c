"""The guest as wasmtime runs it: loaded once per template, instantiated once per Run."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

import wasmtime
from wasmtime.component import Component, Linker

from . import artifact, memory
from .engine import new_engine


class Machine:
    """`send` and `receive` are the guest's two imports. They must not raise: wasmtime-py keeps a callback's
    exception in one variable for the whole process."""

    send: Callable[[bytes], None]
    receive: Callable[[float], bytes]

    def __init__(self, folder: Path) -> None:
        self.root = str(folder / artifact.ROOT)
        self.engine = new_engine()
        self.component = Component.deserialize_file(self.engine, str(folder / artifact.COMPILED))
        self.linker = Linker(self.engine)
        self.linker.add_wasip2()
        with self.linker.root() as imports:
            imports.add_func("send", lambda _, packet: self.send(packet.encode("latin-1", "replace")))
            imports.add_func("receive", lambda _, seconds: self.receive(seconds).decode("latin-1"))


class Instance:
    """One fresh guest. It has no environment, arguments, stdin or network, and only these folders."""

    def __init__(self, machine: Machine, memory_bytes: int, folders: Mapping[str, str]) -> None:
        wasi = wasmtime.WasiConfig()
        wasi.inherit_stdout()
        wasi.inherit_stderr()
        wasi.preopen_dir(machine.root, "/", fs_mutable=False)
        for name, folder in folders.items():
            wasi.preopen_dir(folder, name)
        self._store = store = wasmtime.Store(machine.engine)
        store.set_wasi(wasi)
        store.set_limits(memory_size=memory_bytes)
        instance = machine.linker.instantiate(store, machine.component)
        warm, align, execute = (instance.get_func(store, name) for name in ("warm", "align", "execute"))
        assert warm and align and execute
        self._warm, self._align, self._execute = warm, align, execute

    def align(self, more_bytes: int = 0) -> None:
        self._align(self._store, more_bytes)

    def take_on(self, image: str) -> None:
        """Become a copy of the guest that the image was made from, which also began with `align`."""
        size = os.path.getsize(image)
        wanted = size - memory.locate()[1]
        while True:
            self.align(max(0, wanted))
            if memory.locate()[1] >= size:
                break
            wanted += wanted // 2 + (1 << 16)  # free space in the heap took the request
        memory.overlay(image)

    def warm(self, rehearse: bool) -> None:
        self._warm(self._store, rehearse)

    def execute(self, packet: bytes) -> bytes:
        returned: str = self._execute(self._store, packet.decode("latin-1"))
        return returned.encode("latin-1", "replace")

    def close(self) -> None:
        self._store.close()
