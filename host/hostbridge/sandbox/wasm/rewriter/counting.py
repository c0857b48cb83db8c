"""Makes a program count what it does, in its own memory, for a profile."""

from .instructions import (
    CALL_INDIRECT,
    I32,
    I32_ADD,
    I32_CONST,
    I32_EQ,
    I32_LOAD,
    I32_STORE,
    LOCAL_GET,
    LOCAL_TEE,
    SELECT,
    Instruction,
)
from .modules import PAGE_BYTES
from .profiles import BEFORE_A_STRETCH, Counts, Profile
from .program import Program, Table

_ONE, _LESS_ONE, _ADD = (I32_CONST, 1), (I32_CONST, -1), (I32_ADD, None)


class Counters:
    def __init__(self, program: Program, image: bytearray) -> None:
        """Adds the code to `program`, and room to `image`."""
        self._end = len(image)
        # Where the numbers are of each function's stretches, and of its indirect calls through a table.
        self._places: dict[str, tuple[list[int], list[tuple[int, Table]]]] = {}
        for function in program.functions:
            stretches, calls = self._places[function.name] = [], []
            slot = function.add_locals(bytes([I32]))
            code = self._count(stretches)
            for instruction in function.code[:-1]:
                opcode, argument = instruction
                if opcode == CALL_INDIRECT:
                    calls.append((place := self._reserve(3), argument[1]))
                    code += _vote(place, slot)
                code.append(instruction)
                if opcode in BEFORE_A_STRETCH:
                    code += self._count(stretches)
            function.code = [*code, function.code[-1]]
        image += bytes((self._end - len(image)) // PAGE_BYTES * PAGE_BYTES + PAGE_BYTES)

    def read(self, memory: memoryview) -> Profile:
        """Of each function that has run."""
        numbers, profile = memory[: self._end].cast("I"), {}
        for name, (stretches, calls) in self._places.items():
            if numbers[stretches[0] // 4]:
                votes = [(table.slots[numbers[at // 4]], numbers[at // 4 + 2]) for at, table in calls]
                targets = [{target.name: float(hits)} if target and hits else {} for target, hits in votes]
                profile[name] = Counts([numbers[at // 4] for at in stretches], targets)
        return profile

    def _reserve(self, count: int) -> int:
        self._end += 4 * count
        return self._end - 4 * count

    def _count(self, places: list[int]) -> list[Instruction]:
        places.append(self._reserve(1))
        return _add(places[-1], [_ONE])


def _vote(leader: int, slot: int) -> list[Instruction]:
    """Boyer and Moore's majority vote finds the usual target with three numbers."""
    lead, hits = leader + 4, leader + 8
    is_leader = [*_read(leader), (LOCAL_GET, slot), (I32_EQ, None)]
    return [
        (LOCAL_TEE, slot),
        *_write(leader, [*_read(leader), (LOCAL_GET, slot), *_read(lead), (SELECT, None)]),
        *_add(lead, [_ONE, _LESS_ONE, *is_leader, (SELECT, None)]),
        *_add(hits, is_leader),
    ]


def _read(address: int) -> list[Instruction]:
    return [(I32_CONST, address), (I32_LOAD, 0)]


def _write(address: int, value: list[Instruction]) -> list[Instruction]:
    return [(I32_CONST, address), *value, (I32_STORE, 0)]


def _add(address: int, value: list[Instruction]) -> list[Instruction]:
    return _write(address, [*_read(address), *value, _ADD])
