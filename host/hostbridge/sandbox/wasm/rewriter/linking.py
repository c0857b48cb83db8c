"""Links the libraries in a component into one program.

They come as shared libraries, which reach each other through tables and find all their data through globals. Once the
snapshot is taken none of that can change, so the calls become direct and the addresses constant.
"""

import collections
from collections.abc import Callable, Mapping

from . import binary
from .binary import NotUnderstoodError
from .components import LIFT, TYPES, Component
from .instructions import CALL, CALL_INDIRECT, END, GLOBAL_GET, GLOBAL_SET, I32_CONST, Instruction
from .program import Canonical, Function, Memo, Program, Signature, Table

_PROCEDURE = b"\x40\0\x01\0"  # a component's type of function, with no parameters and no result


def link(data: bytes, procedures: Mapping[str, str]) -> tuple[Program, bytearray]:
    """The program, and the memory that it starts with. `procedures` are C functions to export, by the export's name."""
    component = Component(data)
    if len(component.memories) != 1:
        raise NotUnderstoodError(f"it has {len(component.memories)} memories")
    exports = component.exports | {name: _lift(component, function) for name, function in procedures.items()}
    hosts = {each.function: each for each in component.imports if each.function}
    target = Memo(_target).__getitem__
    live, used = _reach(list(exports.values()), hosts, target)

    tables = {argument[1] for opcode, argument in used if opcode == CALL_INDIRECT}
    if len(tables) > 1:
        raise NotUnderstoodError("it calls through several tables")
    table = tables.pop() if tables else Table([])
    table.slots = [function and target(function) for function in table.slots]

    written = dict.fromkeys(argument for opcode, argument in used if opcode == GLOBAL_SET)
    changes: dict[Instruction, Instruction] = {}
    for opcode, argument in used:
        if opcode == CALL:
            changes[opcode, argument] = CALL, target(argument)
        elif opcode == GLOBAL_GET and argument not in written:
            changes[opcode, argument] = I32_CONST, argument.value
    functions = [function for function in component.functions if function in live]
    for function in functions:
        function.code = list(map(changes.get, function.code, function.code))

    host_table = Table([function for function in hosts if function in live])
    stubs = list(filter(None, host_table.slots))
    for slot, stub in enumerate(stubs):
        call = CALL_INDIRECT, (stub.signature, host_table)
        stub.code = [*stub.signature.forwarding(), (I32_CONST, slot), call, (END, None)]
    functions += stubs
    _name_apart(functions)
    declarations = [*component.declarations, (TYPES, binary.vector([_PROCEDURE]))]
    imports = [hosts[stub] for stub in stubs]
    program = Program(
        functions, list(written), table, host_table, imports, exports, declarations, component.function_count
    )
    return program, component.memories[0].contents


def _lift(component: Component, name: str) -> Canonical:
    found = [function for function in component.functions if function.name == name]
    if [function.signature for function in found] != [Signature(b"", b"")]:
        raise NotUnderstoodError(f"it has no one procedure {name}")
    return Canonical(bytes([LIFT, 0]), [], found[0], binary.number(component.type_count))


def _target(function: Function) -> Function:
    """Libraries that import each other do so through functions that only pass their arguments to a slot of a table."""
    passed = []
    while function not in passed and len(function.code) == len(forwarding := function.signature.forwarding()) + 3:
        *arguments, (first, slot), (second, call), _ = function.code
        if arguments != forwarding or (first, second) != (I32_CONST, CALL_INDIRECT):
            break
        signature, table = call
        found = table.slots[slot] if 0 <= slot < len(table.slots) else None
        if found is None or not found.signature == signature == function.signature:
            break  # it traps, and will go on doing so
        passed.append(function)
        function = found
    return function


def _reach(
    exports: list[Canonical], hosts: Mapping[Function, Canonical], target: Callable[[Function], Function]
) -> tuple[set[Function], dict[Instruction, None]]:
    """The functions that can ever run, and their instructions, in an order that is the same in every build."""
    waiting = [function for each in exports for function in (each.function, *each.functions()) if function]
    live: set[Function] = set()
    used: dict[Instruction, None] = {}
    tables: set[Table] = set()
    while waiting:
        if (function := waiting.pop()) in live:
            continue
        live.add(function)
        if function in hosts:
            waiting += hosts[function].functions()
        for instruction in dict.fromkeys(function.code):
            if instruction not in used:
                used[instruction] = None
                opcode, argument = instruction
                if opcode == CALL:
                    waiting.append(target(argument))
                elif opcode == CALL_INDIRECT and argument[1] not in tables:
                    tables.add(argument[1])
                    waiting += map(target, filter(None, argument[1].slots))
    return live, used


def _name_apart(functions: list[Function]) -> None:
    seen: collections.Counter[str] = collections.Counter()
    for function in functions:
        seen[function.name] += 1
        if seen[function.name] > 1:
            function.name += f"~{seen[function.name]}"
