"""The wasmtime engine. The build and the workers must configure it alike, or the artifact will not load."""

import wasmtime
from wasmtime import _ffi as ffi

from .memory import GUARD_BYTES, RESERVED_BYTES, Memory

# Address space, not memory. It is large enough that CPython's own check of the C stack always comes
# first, so runaway recursion is a RecursionError and not a trap.
_WASM_STACK_BYTES = 192 << 20
THREAD_STACK_BYTES = 200 << 20


def new_config(memory: Memory | None = None) -> wasmtime.Config:
    # No epochs or fuel: they slow every guest by a fifth, and a worker is simply killed at its deadline.
    config = wasmtime.Config()
    ffi.wasmtime_config_async_stack_size_set(config.ptr(), THREAD_STACK_BYTES)  # must exceed the next
    config.max_wasm_stack = _WASM_STACK_BYTES
    config.macos_use_mach_ports = False  # Mach ports do not survive a fork
    ffi.wasmtime_config_wasm_branch_hinting_set(config.ptr(), True)
    # What compiled code may assume of the memory. wasmtime refuses code that was compiled for other values.
    config.memory_reservation = RESERVED_BYTES
    config.memory_guard_size = GUARD_BYTES
    config.memory_may_move = False
    config.memory_init_cow = False
    if memory:
        memory.install(config)
    return config
