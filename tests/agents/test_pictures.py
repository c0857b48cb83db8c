"""The model sees what its cells display."""

import base64
import io
import sys
import zlib

import PIL.Image
import pytest

import mcp_server
from hostbridge import Session
from hostbridge.agents.screen import MOST_PICTURES, pictures, screen
from hostbridge.records.cells import Cell
from hostbridge.testing import Code, ScriptedModel
from kept import kept_in, new_session

both_runtimes = pytest.mark.parametrize("runtime", ["kernel", "sandbox"])


def picture(size=(30, 20), format="png"):
    PIL.Image.new("RGB", size, "red").save(file := io.BytesIO(), format=format)
    return file.getvalue()


def sizes(images):
    return [PIL.Image.open(io.BytesIO(image.data)).size for image in images]


def showing(*images):
    bundles = ({"image/png": base64.b64encode(image).decode()} for image in images)
    return Cell(outputs=[{"output_type": "display_data", "data": data, "metadata": {}} for data in bundles])


@pytest.fixture(scope="module")
async def host_session(guest):
    async with new_session() as session:
        yield session


@pytest.fixture(scope="module")
async def kernel(host_session):
    async with kept_in(host_session, "kernel") as kept:
        await kept.run("import io, matplotlib, matplotlib.pyplot as plt, pandas as pd, PIL.Image, IPython.display")
        yield kept


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "count"),
    [
        ("pd.Series([1, 2]).plot()", 1),
        ("figure, axes = plt.subplots(); figure", 1),
        ("plt.plot([1, 2]); plt.show(); plt.bar([1], [2]); plt.show()", 2),
        ("figure, axes = plt.subplots(); figure.show()", 1),
        ("matplotlib.use('Agg'); plt.plot([1, 2]); plt.show(); plt.bar([1], [2]); plt.show()", 2),
        ("matplotlib.use('Agg'); figure, axes = plt.subplots(); display(figure); plt.close()", 1),
        ("matplotlib.use('Agg'); plt.plot([1]); plt.savefig('a.png'); plt.close(); IPython.display.Image('a.png')", 1),
        ("PIL.Image.new('RGB', (9, 9))", 1),
        ("PIL.Image.new('RGB', (9, 9)).show()", 1),
    ],
)
async def test_each_usual_way_to_show_a_figure_shows_it_once(kernel, code, count):
    cell = await kernel.runner.execute(f"plt.switch_backend('inline'); {code}")
    assert cell.status == "ok", cell.transcript()
    assert len(pictures(cell)) == count
    assert sum("image/png" in output.get("data", {}) for output in cell.outputs) == count


@pytest.mark.slow
async def test_a_kernel_scales_an_image_and_says_why_it_shows_none(kernel):
    assert sizes(pictures(await kernel.runner.execute("PIL.Image.new('1', (9000, 900))"))) == [(2000, 200)]
    huge = picture()[:16] + (12_000).to_bytes(4) * 2 + picture()[24:29]
    huge += zlib.crc32(huge[12:]).to_bytes(4) + picture()[33:]
    for data, why in ((huge, "may have 100,000,000 pixels"), (picture()[:-30], "truncated"), (b"text", "no PNG")):
        cell = await kernel.runner.execute(f"display({{'image/png': {base64.b64encode(data).decode()!r}}}, raw=True)")
        assert pictures(cell) == []
        assert why in screen(cell, 1000)


async def test_a_guest_displays_image_bytes_also_in_a_cell_that_fails(host_session):
    async with kept_in(host_session, "sandbox") as kept:
        await kept.give(png=picture(), jpeg=picture((8, 9), "jpeg"))
        cell = await kept.runner.execute("display(png, b'text'); 1 / 0")
        assert (sizes(pictures(cell)), cell.stdout) == ([(30, 20)], "b'text'\n")
        cell = await kept.runner.execute("from IPython.display import Image; open('a', 'wb').write(jpeg); Image('a')")
        assert [image.media_type for image in pictures(cell)] == ["image/jpeg"]


@pytest.mark.parametrize("format", ["png", "jpeg", "gif", "webp"])
def test_the_host_passes_on_only_whole_images_under_their_real_type(format):
    data = picture(format=format)
    assert pictures(showing(data)) == [(f"image/{format}", data)]
    for length in range(len(data)):
        assert pictures(showing(data[:length])) == [], length
    assert "1 cut short" in screen(showing(data[:-1]), 1000)


def test_the_model_is_told_of_images_that_are_too_large_or_too_many():
    cell = showing(picture((8001, 1)), *(picture((width, 1)) for width in range(1, MOST_PICTURES + 3)))
    assert sizes(pictures(cell)) == [(width, 1) for width in range(1, MOST_PICTURES + 1)]
    assert screen(cell, 20).splitlines()[-2:] == [
        "[Images that you are not shown: 1 of more than 3,750,000 bytes or 8,000 pixels a side.]",
        "[Images that you are not shown: 2 past the first 8 of this cell.]",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("imports", "plot"),
    [([], "plt.plot([1, 2])"), (["matplotlib.pyplot"], "plt.switch_backend('Agg'); plt.plot([1, 2]); plt.show()")],
)
async def test_a_figure_is_drawn_when_its_cell_ends_in_finish(guest, imports, plot):
    model = ScriptedModel([Code(f"import matplotlib.pyplot as plt; {plot}; finish(1)")])
    async with Session(model=model, kernel=False, agents={"runtime": "kernel", "imports": imports}) as session:
        assert await session.ask("Plot.") == 1
        messages = await session._host.store.read(lambda history: history.messages(session.roots[0].id))
    assert len(messages[-1].images) == 1


@pytest.mark.slow
async def test_the_model_sees_an_mcp_tools_image_in_both_runtimes(guest):
    def script(prompt):
        last = prompt.messages[-1]
        if last.role == "user":
            return Code(last.text.splitlines()[0])
        return Code(f"finish({[last.text.count('points'), sizes(last.images)]})")

    server = {"command": sys.executable, "args": [mcp_server.__file__, "stdio"]}
    arguments = {"png": base64.b64encode(picture((3000, 30))).decode()}
    calls = (f"await host.mcp.s.chart(**{arguments})", f"host_request_sync('mcp.call_tool', dict(server='s', tool='chart', arguments={arguments}))")  # fmt: skip
    async with Session(model=ScriptedModel(script), kernel=False, mcp={"s": server}, agents={"grants": ["mcp.*"]}) as session:  # fmt: skip
        for call in calls:
            assert await session.ask(call, runtime="kernel") == [1, [[2000, 20]]]
            assert await session.ask(call, runtime="sandbox") == [1, [[3000, 30]]]
