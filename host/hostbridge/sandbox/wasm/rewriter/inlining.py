"""Puts the body of a function where it is often called, and moves what seldom runs out of the way."""

import collections
from collections.abc import Mapping

from .instructions import (
    BLOCK,
    BR,
    BR_IF,
    CALL,
    CALL_INDIRECT,
    END,
    HINT,
    I32,
    I32_CONST,
    I32_NE,
    IF,
    LOCAL_GET,
    LOCAL_SET,
    LOCAL_TEE,
    NOTHING,
    RETURN,
    ZEROS,
    Instruction,
)
from .profiles import BEFORE_A_STRETCH, Counts, Profile
from .program import Function, Program, Signature, Table

# Counts are out of `profiles.TOTAL`. More inlining than this runs slower.
_CALLS_FOR_AN_INSTRUCTION = 10
_MOST_INSTRUCTIONS = 600
_LEAST_CALLS, _LEAST_SHARE, _MOST_TARGETS = 20, 0.15, 3  # for an indirect call to try a function directly
_SELDOM = 1 / 32  # of the times that its function is entered

_COUNT = -2  # no instruction, but a note of how often the code after it runs


def inline(program: Program, profile: Profile) -> None:
    """A function that the profile does not describe stays as it is."""
    slots = {(program.table, each.name): (slot, each) for slot, each in enumerate(program.table.slots) if each}
    bodies = {
        function: _counted(function, counts, slots)
        for function in program.functions
        if (counts := profile.get(function.name)) and counts.fit(function)
    }
    for function in bodies:
        function.code = _hinted(_Expansion(function, bodies).code)
    # What runs most then shares pages and cache lines.
    program.functions.sort(key=lambda function: -sum(profile[function.name].stretches) if function in bodies else 0)


def _counted(function: Function, counts: Counts, slots: Mapping[tuple[Table, str], tuple[int, Function]]) -> Function:
    """A copy with a count before each stretch, whose indirect calls try their usual targets first."""
    stretches, calls = iter(counts.stretches), iter(counts.targets)
    body = Function(function.name, function.signature, function.locals, [(_COUNT, count := next(stretches))])
    for instruction in function.code[:-1]:
        opcode, argument = instruction
        if opcode == CALL_INDIRECT:
            signature, table = argument
            ranked = sorted(next(calls).items(), key=lambda entry: -entry[1])[:_MOST_TARGETS]
            usual = [
                (*found, hits)
                for name, hits in ranked
                if hits >= max(_LEAST_CALLS, count * _LEAST_SHARE)
                if (found := slots.get((table, name))) and found[1].signature == signature
            ]
            body.code += _direct_first(body, instruction, usual, count) if usual else [instruction]
        else:
            body.code.append(instruction)
            if opcode in BEFORE_A_STRETCH:
                body.code.append((_COUNT, count := next(stretches)))
    body.code.append((END, None))
    return body


def _direct_first(
    body: Function, call: Instruction, usual: list[tuple[int, Function, float]], count: float
) -> list[Instruction]:
    signature, left = call[1][0], count
    first = body.add_locals(signature.parameters + bytes([I32]))
    *arguments, chosen = operands = [(LOCAL_GET, first + at) for at in range(len(signature.parameters) + 1)]
    code: list[Instruction] = [*((LOCAL_SET, local) for _, local in reversed(operands)), _block(signature)]
    for slot, target, hits in usual:
        left -= hits
        code += [(BLOCK, NOTHING), chosen, (I32_CONST, slot), (I32_NE, None), (BR_IF, 0)]
        code += [(_COUNT, hits), *arguments, (CALL, target), (BR, 1), (END, None), (_COUNT, left)]
    return [*code, *operands, call, (END, None), (_COUNT, count)]


class _Expansion:
    """The code of one function, with those in it that are worth their length."""

    def __init__(self, function: Function, bodies: Mapping[Function, Function]) -> None:
        self.code: list[Instruction] = []
        self._function, self._bodies = function, bodies
        self._spare: dict[int, list[int]] = collections.defaultdict(list)  # locals that a callee has done with
        function.locals = bodies[function].locals
        self._copy([function], list(range(len(function.signature.parameters + function.locals))), 1)

    def _copy(self, chain: list[Function], own_locals: list[int], share: float) -> None:
        """`share` is how many of the calls of the last in `chain` come this way."""
        depth, count = 0, 0.0
        for instruction in self._bodies[chain[-1]].code:
            opcode, argument = instruction
            if opcode == _COUNT:
                instruction = _COUNT, (count := argument * share)
            elif LOCAL_GET <= opcode <= LOCAL_TEE:
                instruction = opcode, own_locals[argument]
            elif BLOCK <= opcode <= IF:
                depth += 1
            elif opcode == END:
                depth -= 1
            elif opcode == RETURN:
                instruction = BR, depth
            elif opcode == CALL and argument not in chain and self._is_worth(argument, count):
                self._put_in([*chain, argument], count)
                instruction = _COUNT, count
            self.code.append(instruction)

    def _is_worth(self, callee: Function, count: float) -> bool:
        body = self._bodies.get(callee)
        return body is not None and len(body.code) <= min(_MOST_INSTRUCTIONS, count / _CALLS_FOR_AN_INSTRUCTION)

    def _put_in(self, chain: list[Function], count: float) -> None:
        body = self._bodies[chain[-1]]
        types, passed = body.signature.parameters + body.locals, len(body.signature.parameters)
        own = [self._local(kind) for kind in types]
        self.code += [(LOCAL_SET, local) for local in reversed(own[:passed])]
        for kind, local in zip(body.locals, own[passed:], strict=True):
            self.code += [ZEROS[kind], (LOCAL_SET, local)]
        self.code.append(_block(body.signature))  # which the callee's last `end` closes
        self._copy(chain, own, count / max(count, body.code[0][1]))
        for kind, local in zip(types, own, strict=True):
            self._spare[kind].append(local)

    def _local(self, kind: int) -> int:
        return self._spare[kind].pop() if self._spare[kind] else self._function.add_locals(bytes([kind]))


def _block(signature: Signature) -> Instruction:
    return BLOCK, signature.results[0] if signature.results else NOTHING


def _hinted(code: list[Instruction]) -> list[Instruction]:
    """The compiler moves aside the code that a hint calls unlikely, however else that code is reached.

    So a hint says that a stretch seldom runs at all, and not that one branch seldom goes there.
    """
    seldom = code[0][1] * _SELDOM
    hints: dict[int, bool] = {}
    blocks: list[tuple[int, list[int]]] = [(BLOCK, [])]  # those that are open, and where the branches to each are
    ways_in: list[tuple[int, bool]] = []  # to the next instruction: a branch, and the hint that leads elsewhere
    for at, (opcode, argument) in enumerate(code):
        if opcode == _COUNT and argument <= seldom:
            hints.update([way for way in ways_in if way[0] not in hints][:1])
        ways_in = []
        if BLOCK <= opcode <= IF:
            blocks.append((opcode, []))
        elif opcode == BR_IF:
            blocks[-1 - argument][1].append(at)
            ways_in = [(at, True)]
        elif opcode == END:
            kind, branches = blocks.pop()
            ways_in = [(branch, False) for branch in branches if kind == BLOCK]
    hinted: list[Instruction] = []
    for at, instruction in enumerate(code):
        if at in hints:
            hinted.append((HINT, hints[at]))
        if instruction[0] != _COUNT:
            hinted.append(instruction)
    return hinted
