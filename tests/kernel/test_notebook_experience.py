"""Magics and displays, and the kernel as Jupyter's own conformance tests see it."""

import jupyter_kernel_test
import pytest

from support import obedient, value

HOSTILE = "<img src=x onerror=alert(1)>"


def html(cell):
    return "".join(output.get("data", {}).get("text/html", "") for output in cell.outputs)


@pytest.mark.slow
async def test_sandbox_magic_takes_variables_streams_output_and_binds_the_result(session):
    await value(session, "numbers = [1, 2]")
    cell = await session.execute(
        f"%%sandbox numbers -o total\nprint('hi'); await host.math.add(*inputs['numbers']), {HOSTILE!r}"
    )
    assert (cell.stdout, await value(session, "total")) == ("hi\n", [3, HOSTILE])
    assert ("math.add" in html(cell), "<img" in html(cell)) == (True, False)
    failed = await session.execute("%%sandbox -o total\n1 / 0")
    assert (failed.error.message, await value(session, "total[0]")) == ("ZeroDivisionError: division by zero", 3)
    assert (await session.execute("%%sandbox missing\n1")).error.type == "UsageError"


@pytest.mark.slow
async def test_ask_magic_passes_variables_and_binds_the_answer(shared_tree):
    await value(shared_tree, "a, b = 2, 3")
    await value(shared_tree, "%%ask a b -o product\nfinish(context['a'] * context['b'])")
    await value(shared_tree, "%%ask a\nfinish(context + 1)")
    assert await value(shared_tree, "product, answer") == (6, 3)


async def test_host_magic_shows_the_table_and_the_usage(session):
    cell = await session.execute("%host")
    assert "math.add(a: int, b: int = 0) -> int" in cell.transcript()
    assert ("Used: 0 calls" in cell.transcript(), "Add two integers." in html(cell)) == (True, True)


@pytest.mark.slow
async def test_a_cell_has_one_tree_that_stays_small(open_session, guest):
    session = await open_session(model=obedient(), agents={"runtime": "sandbox"})
    cell = await session.execute(
        "await rlm.ask('finish(0)'); _ = await rlm.map('finish(1)', range(199)); await rlm.llm(['a', 'b']);"
    )
    (tree,) = cell.outputs
    text = tree["data"]["text/plain"]
    assert ("200 completed" in text, "202/202" in text, "and 188 more" in text) == (True, True, True)
    assert len(html(cell)) < 20_000


async def test_nothing_that_a_child_writes_becomes_markup(shared_tree):
    bundle = {
        "text/html": "<script>1</script>",
        "application/javascript": "1",
        "image/svg+xml": "<svg/>",
        "image/png": '"><script>',
    }
    task = f"print({HOSTILE!r}); display({bundle!r}, raw=True); finish({HOSTILE!r})"
    cell = await shared_tree.execute(f"child = await rlm.run({task!r}, name={HOSTILE!r}); await child.result(); child")
    assert "&lt;img" in html(cell)
    assert not any(tag in html(cell) for tag in ("<img", "<script", "<svg"))
    assert {kind for output in cell.outputs for kind in output["data"]} == {"text/plain", "text/html"}


@pytest.mark.slow
class TestConformance(jupyter_kernel_test.KernelTests):
    kernel_name = "hostbridge"
    language_name = "python"
    file_extension = ".py"
    code_hello_world = "print('hello, world')"
    code_stderr = "import sys; print('test', file=sys.stderr)"
    completion_samples = ({"text": "zi", "matches": {"zip"}},)
    complete_code_samples = ("1", "print('hello')")
    incomplete_code_samples = ("print('''hello", "def f(x):\n  x*2")
    invalid_code_samples = ("import = 7q",)
    code_page_something = "zip?"
    code_generate_error = "raise ValueError"
    code_execute_result = ({"code": "1 + 2 + 3", "result": "6"},)
    code_display_data = ({"code": "display({'text/html': 'a'}, raw=True)", "mime": "text/html"},)
    code_history_pattern = "1?+*"
    supported_history_operations = ("tail", "search")
    code_inspect_sample = "zip"
    code_clear_output = "from IPython.display import clear_output; clear_output()"
