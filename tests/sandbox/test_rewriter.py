"""The rewriter on components that are small enough to read."""

import pytest
import wasmtime
from wasmtime.component import Component, Linker

from hostbridge.sandbox.wasm.engine import new_config
from hostbridge.sandbox.wasm.memory import Memory
from hostbridge.sandbox.wasm.rewriter import NotUnderstoodError, linking, writing
from hostbridge.sandbox.wasm.rewriter.instructions import CALL_INDIRECT, GLOBAL_GET

# Laid out as componentize-py does it. `$first` reaches `$second`, which comes later, through the table.
LIBRARIES = """(component
  (import "twice" (func $twice (param "n" u32) (result u32)))
  (core func $twice (canon lower (func $twice)))
  (core module $main
    (memory (export "memory") 1) (table (export "table") 4 funcref) (data (i32.const 2000) "\\07\\00\\00\\00\\09")
    (global (export "base") i32 (i32.const 2000)) (global (export "calls") (mut i32) (i32.const 100))
    (func (export "later") (param i32) (result i32) (call_indirect (param i32) (result i32) (local.get 0) (i32.const 1)))
    ;; main
  )
  (core module $first
    (import "env" "memory" (memory 1)) (import "env" "table" (table 0 funcref))
    (import "env" "base" (global $base i32)) (import "env" "calls" (global $calls (mut i32)))
    (import "env" "later" (func $later (param i32) (result i32)))
    (global $datum i32 (i32.add (global.get $base) (i32.const 4)))
    (func $run (export "run") (param $n i32) (result i32)
      (global.set $calls (i32.add (global.get $calls) (i32.const 1)))
      ;; code
      (block (block (br_table 0 1 (local.get $n))) (return (i32.load (global.get $datum))))
      (i32.add (global.get $calls) (call $later (local.get $n)))))
  (core module $second
    (import "env" "table" (table 0 funcref)) (import "host" "twice" (func $twice (param i32) (result i32)))
    (elem (i32.const 1) $quadruple)
    (func $quadruple (param i32) (result i32) (call $twice (call $twice (local.get 0))))
    (func $unused))
  (core instance $main (instantiate $main))
  (core instance $first (instantiate $first (with "env" (instance $main))))
  (core instance (instantiate $second (with "env" (instance $main)) (with "host" (instance (export "twice" (func $twice))))))
  ;; component
  (func (export "run") (param "n" u32) (result u32) (canon lift (core func $first "run"))))"""


def libraries(**more):
    text = LIBRARIES
    for place, addition in more.items():
        text = text.replace(f";; {place}", addition)
    return bytes(wasmtime.wat2wasm(text))


def answers(component, numbers, image=None):
    memory = Memory() if image else None
    engine = wasmtime.Engine(new_config(memory))
    if memory:
        memory.renew(str(image))
    linker = Linker(engine)
    with linker.root() as root:
        root.add_func("twice", lambda store, n: 2 * n)
    with wasmtime.Store(engine) as store:
        run = linker.instantiate(store, Component(engine, component)).get_func(store, "run")
        return [run(store, number) for number in numbers]


def test_linked_libraries_answer_as_before_with_direct_calls_and_constant_addresses(tmp_path):
    program, image = linking.link(libraries(), {})
    (tmp_path / "image").write_bytes(image)
    assert answers(writing.write(program), [0, 1, 5], tmp_path / "image") == [9, 106, 123]
    assert answers(libraries(), [0, 1, 5]) == [9, 106, 123]
    run, quadruple, _ = program.functions
    assert (run.name, quadruple.name) == ("run", "quadruple")
    assert CALL_INDIRECT not in dict(run.code)
    assert {argument.value for opcode, argument in run.code if opcode == GLOBAL_GET} == {100}


def test_the_code_does_not_depend_on_what_the_memory_holds():
    one, other = (linking.link(libraries(main=f'(data (i32.const 9) "{text}")'), {}) for text in ("a", "bc"))
    assert writing.write(one[0]) == writing.write(other[0])
    assert (one[1][9:11], other[1][9:11]) == (b"a\0", b"bc")


@pytest.mark.parametrize(
    ("place", "addition", "why"),
    [
        ("code", "(table.set (i32.const 1) (ref.null func))", "an instruction"),
        ("code", "(table.copy (i32.const 1) (i32.const 2) (i32.const 1))", "an instruction that begins with fc 0e"),
        ("code", "(drop (v128.const i64x2 0 0))", "an instruction that begins with fd"),
        ("code", "(return_call $later (i32.const 0))", "an instruction that begins with 12"),
        ("code", "(i32.const 1) (block (param i32) (drop))", "an instruction that begins with 02"),
        ("main", "(func $begin) (start $begin)", "a section of the kind 8"),
        ("main", "(memory 1)", "2 memories"),
        ("main", "(memory i64 1)", "a memory"),
        ("main", '(data "passive")', "a data segment"),
        ("main", '(data (i32.const 65536) "x")', "outside its table or memory"),
        ("main", "(elem func 0)", "an element segment"),
        ("main", "(global i64 (i64.const 0))", "a global"),
        ("main", "(global i32 (i32.mul (i32.const 2) (i32.const 3)))", "a constant expression"),
        ("main", "(func (local externref))", "a local"),
        ("main", "(type (func (result i32 i32)))", "several results"),
        ("main", "(type (func (param i32 v128 i32)))", "no numbers"),
        ("main", "(tag)", "a section of the kind 13"),
        ("main", '(@custom "reloc.CODE" "")', "a section of the kind 0"),
        ("component", "(component (core module))", "a component inside it"),
        ("component", "(core func (canon lower (func $twice) string-encoding=utf16))", "an option"),
    ],
)
def test_what_it_does_not_understand_is_refused(place, addition, why):
    with pytest.raises(NotUnderstoodError, match=why):
        linking.link(libraries(**{place: addition}), {})


def test_a_component_that_is_cut_short_is_refused():
    whole = libraries()
    with pytest.raises(NotUnderstoodError, match="cut short"):
        linking.link(whole[: len(whole) // 2], {})
