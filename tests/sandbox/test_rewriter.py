"""The rewriter on components that are small enough to read."""

import pytest
import wasmtime
from hypothesis import given, settings
from hypothesis import strategies as st
from wasmtime.component import Component, Linker

from hostbridge.sandbox.wasm.engine import new_config
from hostbridge.sandbox.wasm.memory import Memory
from hostbridge.sandbox.wasm.rewriter import NotUnderstoodError, counting, inlining, linking, writing
from hostbridge.sandbox.wasm.rewriter.instructions import CALL, CALL_INDIRECT, GLOBAL_GET, HINT
from hostbridge.sandbox.wasm.rewriter.profiles import BEFORE_A_STRETCH, Counts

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

# What inlining could get wrong: a return from deep inside, locals that count on being zero, a value that waits under a
# call, recursion, a slot that the host's table has too, and a function of another type in the table.
CALLS = """(component
  (import "twice" (func $twice (param "n" u32) (result u32)))
  (core func $twice (canon lower (func $twice)))
  (core module $main
    (import "host" "twice" (func $twice (param i32) (result i32)))
    (memory 1) (table 4 funcref) (elem (i32.const 0) $sum $halve $fibonacci $other)
    (func $sum (param $n i32) (result i32) (local $total i32) (local $real f64)
      (loop $more
        (block (block (br_table 1 1 0 (local.get $n)))
          (local.set $total (i32.add (local.get $total) (local.get $n)))
          (local.set $real (f64.add (local.get $real) (f64.const 1)))
          (if (i32.gt_u (local.get $total) (i32.const 99)) (then (return (i32.trunc_f64_u (local.get $real)))))
          (local.set $n (i32.sub (local.get $n) (i32.const 1)))
          (br $more)))
      (local.get $total))
    (func $halve (param $n i32) (result i32)
      (drop (br_if 0 (i32.const 77) (i32.eqz (local.get $n))))
      (call $less (local.get $n) (i32.shr_u (local.get $n) (i32.const 1))))
    (func $less (param i32 i32) (result i32) (i32.sub (local.get 0) (local.get 1)))
    (func $fibonacci (param $n i32) (result i32)
      (if (result i32) (i32.lt_u (local.tee $n (i32.and (local.get $n) (i32.const 7))) (i32.const 2))
        (then (local.get $n))
        (else (i32.add (call $fibonacci (call $less (local.get $n) (i32.const 1)))
                       (call $fibonacci (call $less (local.get $n) (i32.const 2)))))))
    (func $other (param i64))
    (func $run (export "run") (param $n i32) (result i32)
      (block (br_if 0 (i32.ne (local.get $n) (i32.const 20))) (return (i32.const 5)))
      (i32.add (i32.mul (call $sum (local.get $n)) (call $sum (call $twice (local.get $n))))
        (call_indirect (param i32) (result i32) (local.get $n) (i32.rem_u (local.get $n) (i32.const 3))))))
  (core instance $main (instantiate $main (with "host" (instance (export "twice" (func $twice))))))
  (func (export "run") (param "n" u32) (result u32) (canon lift (core func $main "run"))))"""


def libraries(**more):
    text = LIBRARIES
    for place, addition in more.items():
        text = text.replace(f";; {place}", addition)
    return bytes(wasmtime.wat2wasm(text))


def answers(component, numbers, image=None, memory=None):
    memory = memory or (Memory() if image else None)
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


def link_calls():
    return linking.link(bytes(wasmtime.wat2wasm(CALLS)), {})


@pytest.fixture
def counted(tmp_path):
    """Leaves an image with room for the counts."""
    program, image = link_calls()
    counters, memory = counting.Counters(program, image), Memory()
    (tmp_path / "image").write_bytes(image)
    answers(writing.write(program), [0, 3, 6, 1] * 1000, tmp_path / "image", memory)
    return counters.read(memory.contents())


def test_a_profile_has_each_stretch_and_the_usual_target_of_what_has_run(counted):
    assert counted["run"] == Counts([4000, 0, 4000], [{"sum": 3000}])
    assert counted["halve"] == Counts([1000, 1000], [])
    assert "fibonacci" not in counted


def test_what_is_often_called_is_inlined_and_what_never_ran_is_marked(counted, tmp_path):
    program, _ = link_calls()
    inlining.inline(program, counted)
    run = next(function for function in program.functions if function.name == "run")
    assert CALL not in dict(run.code)
    assert (HINT, True) in run.code
    assert answers(writing.write(program), range(30), tmp_path / "image") == answers(
        wasmtime.wat2wasm(CALLS), range(30)
    )


def test_no_profile_can_change_an_answer(tmp_path):
    expected = answers(wasmtime.wat2wasm(CALLS), range(30))
    counts = st.sampled_from([0, 1, 1e3, 1e5, 1e7])
    targets = st.dictionaries(st.sampled_from(["sum", "halve", "fibonacci", "other", "less", "gone"]), counts)

    @settings(max_examples=40, deadline=None, derandomize=True, database=None)
    @given(st.data())
    def check(data):
        program, image = link_calls()
        profile = {}
        for function in program.functions:
            opcodes = [opcode for opcode, _ in function.code]
            stale = data.draw(st.integers(0, 9)) == 9
            stretches = [data.draw(counts) for opcode in opcodes[: -1 if stale else None] if opcode in BEFORE_A_STRETCH]
            profile[function.name] = Counts(
                stretches, [data.draw(targets) for _ in range(opcodes.count(CALL_INDIRECT))]
            )
        inlining.inline(program, profile)
        (tmp_path / "image").write_bytes(image)
        assert answers(writing.write(program), range(30), tmp_path / "image") == expected

    check()


def test_a_call_to_the_host_never_goes_to_the_same_slot_of_the_other_table(counted, tmp_path):
    program, _ = link_calls()
    inlining.inline(program, counted | {"host#twice": Counts([4000], [{"sum": 4000}])})
    assert answers(writing.write(program), [7], tmp_path / "image") == answers(wasmtime.wat2wasm(CALLS), [7])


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
