"""A function's code as a list of (opcode, argument). Only the instructions that the guest's libraries use are known.

None of them can change a table, so what a table holds after instantiation it holds for good.
"""

import re
from typing import Any

from . import binary
from .binary import NotUnderstoodError, Reader

Instruction = tuple[int, Any]

UNREACHABLE, BLOCK, LOOP, IF, ELSE, END = 0x00, 0x02, 0x03, 0x04, 0x05, 0x0B
BR, BR_IF, BR_TABLE, RETURN, CALL, CALL_INDIRECT, DROP, SELECT = 0x0C, 0x0D, 0x0E, 0x0F, 0x10, 0x11, 0x1A, 0x1B
LOCAL_GET, LOCAL_SET, LOCAL_TEE, GLOBAL_GET, GLOBAL_SET = range(0x20, 0x25)
LOADS, STORES = range(0x28, 0x36), range(0x36, 0x3F)
I32_LOAD, I32_STORE = LOADS[0], STORES[0]
I32_CONST, I64_CONST, F32_CONST, F64_CONST, I32_EQZ, I32_EQ, I32_NE = range(0x41, 0x48)
I32_ADD = 0x6A
NOTHING, F64, F32, I64, I32 = 0x40, *range(0x7C, 0x80)  # what a block yields, and the types of values
VALUE_TYPES = bytes([I32, I64, F32, F64])
ZEROS: dict[int, Instruction] = {
    I32: (I32_CONST, 0),
    I64: (I64_CONST, 0),
    F32: (F32_CONST, bytes(4)),
    F64: (F64_CONST, bytes(8)),
}
# No instruction, but a note on the `br_if` or `if` that follows: whether its condition is nearly always true.
HINT = -1

_INDEXED = frozenset([BR, BR_IF, CALL, *range(LOCAL_GET, GLOBAL_SET + 1)])
# One match is one instruction. A pattern cannot count the labels of a `br_table`, so that, like anything unknown,
# matches with all that follows it.
_INSTRUCTION = re.compile(
    rb"""[\x0c\x0d\x10\x20-\x24\x41\x42] [\x80-\xff]*+ .    # a number
       | [\x00\x01\x05\x0b\x0f\x1a\x1b\x45-\xc4]            # no argument
       | [\x28-\x3e] [\x00-\x03] [\x80-\xff]*+ .            # an alignment and an offset, in the one memory
       | [\x02-\x04] [\x40\x7c-\x7f]                        # a block with no parameters
       | \x11 [\x80-\xff]*+ . [\x80-\xff]*+ .               # a type and a table
       | \x43 .{4} | \x44 .{8} | [\x3f\x40] \x00
       | \xfc (?: [\x00-\x07] | \x0a\x00\x00 | \x0b\x00 )   # saturating conversions, memory.copy and memory.fill
       | .+""",
    re.VERBOSE | re.DOTALL,
)
_FUNCTION_END = b"\x0b"


def split(code: bytes) -> list[bytes]:
    """The bytes of each instruction. There are millions, and few different ones, so callers `decode` each kind once."""
    pieces: list[bytes] = _INSTRUCTION.findall(code)
    while pieces and pieces[-1][0] == BR_TABLE:
        reader = Reader((last := pieces.pop())[1:])
        for _ in range(reader.number() + 1):
            reader.number()
        if not (rest := reader.rest()):
            raise NotUnderstoodError("a function has no end")
        pieces.append(last[: -len(rest)])
        pieces += _INSTRUCTION.findall(rest)
    if pieces[-1:] != [_FUNCTION_END]:
        raise NotUnderstoodError(f"it has an instruction that begins with {b''.join(pieces[-1:])[:2].hex(' ')}")
    return pieces


def decode(piece: bytes) -> Instruction:
    opcode, reader = piece[0], Reader(piece[1:])
    if opcode in _INDEXED:
        return opcode, reader.number()
    if opcode in (I32_CONST, I64_CONST):
        return opcode, reader.number(signed=True)
    if opcode in LOADS or opcode in STORES:
        reader.byte()  # the alignment is only a hint
        return opcode, reader.number()
    if opcode in (BLOCK, LOOP, IF):
        return opcode, reader.byte()
    if opcode == BR_TABLE:
        return opcode, (*reader.vector(reader.number), reader.number())
    if opcode == CALL_INDIRECT:
        return opcode, (reader.number(), reader.number())
    return opcode, reader.rest() or None


def encode(opcode: int, argument: Any) -> bytes:
    if opcode in _INDEXED:
        rest = binary.number(argument)
    elif opcode in (I32_CONST, I64_CONST):
        rest = binary.signed(argument)
    elif opcode in LOADS or opcode in STORES:
        rest = b"\0" + binary.number(argument)
    elif opcode in (BLOCK, LOOP, IF):
        rest = bytes([argument])
    elif opcode == BR_TABLE:
        rest = b"".join(map(binary.number, (len(argument) - 1, *argument)))
    elif opcode == CALL_INDIRECT:
        rest = b"".join(map(binary.number, argument))
    else:
        rest = argument or b""
    return bytes([opcode]) + rest


def wrapped(value: int) -> int:
    """As an `i32.const` holds it."""
    return (value + 2**31) % 2**32 - 2**31
