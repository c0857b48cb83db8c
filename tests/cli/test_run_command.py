"""`hostbridge run` saves the notebook that nbclient would, and ends as a command should."""

import json
import re
import signal
import subprocess

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat import v4

from support import TOOLS, cli, spawn, until

pytestmark = pytest.mark.slow

CELLS = [
    (
        "import ipywidgets\nfrom IPython.display import clear_output\nbox = ipywidgets.Output()\nprint('outside')\ndisplay(box)\n"
        "with box:\n    clear_output()\n    print('inside')"
    ),
    "shown = display('first', display_id=True)",
    "shown.update('from a later cell'); ipywidgets.Image(value=b'bytes')",
    "print('gone'); clear_output(wait=True); print('kept')",
    "print('x' * 3_000_000)",
    "",
    "6 * 7",
    "_, Out[6], len(In)",
]


def write(file, *cells):
    spec = {"name": "hostbridge", "display_name": "hostbridge", "language": "python"}
    cells = [v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
    nbformat.write(v4.new_notebook(cells=cells, metadata={"kernelspec": spec}), file)
    return file


def comparable(document):
    """Without the times, and with each widget's random id as a number."""
    for cell in document.cells:
        cell.metadata.execution = sorted(cell.metadata.get("execution", ()))
    (widgets,) = document.metadata.widgets.values()
    widgets["state"] = sorted(widgets["state"].values(), key=lambda widget: widget["model_name"])
    return json.loads(re.sub(r"[0-9a-f]{32}", "ID", json.dumps(document)))


async def test_the_saved_notebook_is_nbclients(tmp_path):
    skipped = v4.new_code_cell(
        "1 / 0", metadata={"tags": ["skip-execution"]}, outputs=[v4.new_output("stream", text="old")]
    )
    allowed = v4.new_code_cell("1 / 0", metadata={"tags": ["raises-exception"]})
    file = write(tmp_path / "in.ipynb", *CELLS, skipped, allowed, v4.new_markdown_cell("text"), "'after'")
    code, out, err = await cli("run", file, "-o", tmp_path / "out.ipynb")
    assert code == 0, err
    assert "outside" in out
    theirs = await NotebookClient(nbformat.read(file, 4)).async_execute()
    assert comparable(nbformat.read(tmp_path / "out.ipynb", 4)) == comparable(
        nbformat.reads(nbformat.writes(theirs), 4)
    )


@pytest.mark.parametrize(
    ("cell", "said"),
    [("import time; time.sleep(60)", "status timeout"), ("import os; os._exit(3)", "status died. the kernel and its")],
)
async def test_a_cell_that_overruns_or_ends_the_kernel_ends_the_run(tmp_path, cell, said):
    tagged = v4.new_code_cell(cell, metadata={"tags": ["raises-exception"]})  # which excuses only an exception
    file = write(tmp_path / "in.ipynb", tagged, "print('never')")
    code, _, err = await cli("run", file, "-o", file, "--timeout", 1 if "timeout" in said else 60)
    assert code == 1
    assert said in err
    assert [[output.output_type for output in cell.outputs] for cell in nbformat.read(file, 4).cells] == [["error"], []]


async def test_the_configuration_beside_a_notebook_counts_from_any_folder_once_it_is_trusted(tmp_path):
    (folder := tmp_path / "my project").mkdir()
    (folder / "hostbridge.toml").write_text(f"handlers = [{TOOLS!r}]")
    write(folder / "in.ipynb", "await host.math.add(a=40, b=2)")
    where = {"cwd": tmp_path, "env": {"HOSTBRIDGE_CONFIG": ""}}
    code, _, err = await cli("run", "my project/in.ipynb", **where)
    assert code == 1
    subprocess.run(re.search("not available.*`(.*)`", err)[1], shell=True, check=True, capture_output=True)
    assert (await cli("run", "my project/in.ipynb", **where))[:2] == (0, "42\n")


async def test_ctrl_c_stops_the_cell_and_saves_what_it_had_printed(tmp_path):
    file = write(tmp_path / "in.ipynb", "import time\nprint('so far')\nopen('begun', 'w').close()\ntime.sleep(60)", "1")
    process = await spawn("-m", "hostbridge", "run", file, "-o", file)
    await until((tmp_path / "begun").exists)
    process.send_signal(signal.SIGINT)
    _, err = await process.communicate()
    assert process.returncode == 1
    assert b"Traceback" not in err
    first, second = nbformat.read(file, 4).cells
    assert [output.get("text") or output.ename for output in first.outputs] == ["so far\n", "KeyboardInterrupt"]
    assert second.outputs == []
