"""Compiling only the last statement through a tree gives what compiling all of it that way gives."""

import ast
import io
import warnings

from hypothesis import given, settings
from hypothesis import strategies as st
from programs import load_programs

from hostbridge.sandbox.guest import compiling

# Each of these can be all or part of a statement, a string or a comment, depending on the lines around it.
LINES = """x = 1|x|x, *y|x; y|y = 2; x|x; y = 2|'doc'|x: int = 1|'''|#'''|x = '''|''' + x|x + \\|x = \\|lambda \\|x: int|(|)|[x|
for x in y]|for x in y: x|if x:|  x|else: y|@x|def f(): pass|# note||\f|\fx|await x|global x|x is 1|'\\d'|f"{|x: y #}"|
from __future__ import annotations|return|try: x|finally: y|'a\\|x #'|yield"""
SOURCES = st.lists(
    st.tuples(st.sampled_from(LINES.replace("\n", "").split("|")), st.sampled_from(["\n", "\n", "\n", "\r\n", "\r"])),
    max_size=4,
).map(lambda lines: "".join(map("".join, lines)))


def outcome(compile_parts, source):
    with warnings.catch_warnings(record=True, action="always") as warned:
        try:
            parts = compile_parts(source)
        except SyntaxError as error:
            parts = str(error)
    return parts, [(str(warning.message), warning.lineno) for warning in warned]


def direct(source):
    return compiling.from_lines(io.StringIO(source, newline="").readlines(), "f")


def by_tree(source):
    return compiling.from_tree(ast.parse(source, "f"), "f")


def same(source):
    nothing = compile("", "f", "exec")  # a head of comments becomes this
    (got, got_warnings), (expected, expected_warnings) = outcome(direct, source), outcome(by_tree, source)
    if len(got) > len(expected):
        got = [part for part in got if part != nothing]
    assert (got, got_warnings) == (expected, expected_warnings)


@settings(max_examples=600, deadline=None, derandomize=True, database=None)
@given(SOURCES, st.booleans())
def test_any_lines_give_the_same_code_errors_and_warnings(source, ends_open):
    same(source.rstrip("\r\n") if ends_open else source)


def test_programs_give_the_same_code():
    for source in load_programs().values():
        same(source)


async def test_a_last_line_that_only_looks_like_a_statement_does_not_hide_the_value(sandbox):
    values = {
        "'''\nx=1\n#'''": "\nx=1\n#",
        'x = 7\nf"{\nx: #d}"': " 7",
        "x = 2\n1 + \\\nx": 3,
        "[x\nfor x in 'a']": ["a"],
    }
    assert {code: (await sandbox.run(code)).result for code in values} == values


async def test_a_warning_about_the_source_is_given_once(sandbox):
    response = await sandbox.run("x = 1\nx is 1")
    assert (response.result, response.stderr.count("SyntaxWarning")) == (True, 1)
