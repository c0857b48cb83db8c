"""Every example in the README and the docs runs, and shows what its page says."""

import contextlib
import os
import re

import pytest

from examples import PAGES, Notebook, Reader, examples_of, furnish, missing
from model_server import ModelServer
from support import ROOT

MODEL = "openai-chat:scripted"
LAB = 'python3 -m venv .venv && .venv/bin/pip install ".[lab]" && .venv/bin/jupyter lab notebooks\n'

# The only blocks that these tests do not run, by their page and their start, with what does.
ELSEWHERE = {
    ("README.md", "python3 -m venv .venv && .venv/bin/pip install . "): ".ci/installs, and test_notebooks.py",
    ("README.md", 'python3 -m venv .venv && .venv/bin/pip install ".[test]"'): ".ci/run",
    ("README.md", LAB): ".ci/run installs that extra, and the browser tests start JupyterLab",
    ("docs/tutorial.md", LAB): "it is the README's",
    ("CONTRIBUTING.md", "python3 -m venv .venv"): ".ci/run installs the same extras",
    ("docs/architecture.md", " JupyterLab, nbclient"): "it is a diagram",
    ("docs/guarantees.md", "HOSTBRIDGE_TEST_SOAK=1"): "test_faults.py is its short form",
    ("docs/performance.md", 'pip install ".[bench]"'): "whoever measures: it takes many minutes",
    ("docs/performance.md", "python tests/ray_cluster.py"): "whoever measures: it takes minutes",
}
EXAMPLES = {(name := str(page.relative_to(ROOT))): examples_of(page.read_text(), name) for page in PAGES}
TO_RUN = {
    name: [one for one in found if not any(name == page and one.code.startswith(start) for page, start in ELSEWHERE)]
    for name, found in EXAMPLES.items()
}


@pytest.fixture(scope="module")
async def provider():
    async with ModelServer() as server:
        server.keyless = ["/v1/chat/completions"]
        yield server


@pytest.fixture(scope="module")
async def shared(provider, tmp_path_factory):
    """A folder, and a kernel in it, for all the pages that change no setting, and need not be the newest session."""
    folder, config = tmp_path_factory.mktemp("pages"), ROOT / "notebooks/hostbridge.toml"
    settings = provider.environment() | {"HOSTBRIDGE_MODEL": MODEL, "HOSTBRIDGE_CONFIG": str(config)}
    async with on_demand(folder, os.environ | settings) as notebook:
        yield folder, notebook


@contextlib.asynccontextmanager
async def on_demand(folder, environment):
    started = []

    async def notebook():
        if not started:
            started.append(await Notebook.start(folder, environment))
        return started[0]

    notebook.started = started
    try:
        yield notebook
    finally:
        for one in started:
            await one.close()


@pytest.mark.parametrize("page", [page for page, found in TO_RUN.items() if found])
@pytest.mark.slow
async def test_a_pages_examples_run(guest, provider, shared, tmp_path, monkeypatch, page):
    code = "\n".join(one.code for one in TO_RUN[page])
    sets_model = re.search(r"(?m)^%model ", code)
    for name, value in (provider.environment() | {"HOSTBRIDGE_MODEL": MODEL}).items():
        if name.endswith("_URL") or not sets_model:  # a page that sets a model starts with no model and no key
            monkeypatch.setenv(name, value)
    async with contextlib.AsyncExitStack() as exits:
        if sets_model or re.search(r"(?m)^(#|%%writefile( -a)?) hostbridge.toml|budget\.set|sessions \w+ last", code):
            monkeypatch.delenv("HOSTBRIDGE_CONFIG")
            folder, notebook = tmp_path, await exits.enter_async_context(on_demand(tmp_path, dict(os.environ)))
        else:
            folder, notebook = shared
            for used in notebook.started:
                assert await used.run("%reset -f") == (True, "")
        furnish(folder)
        reader = Reader(folder, provider, notebook)
        for example in TO_RUN[page]:
            await reader.follow(example)


@pytest.mark.parametrize(("page", "start"), ELSEWHERE)
def test_a_block_that_is_run_elsewhere_exists_once_and_names_real_files(page, start):
    (block,) = [one for one in EXAMPLES[page] if one.code.startswith(start)]
    named = re.findall(r"(?:tests|benchmarks|notebooks|docs)/[\w/.]+", block.code)
    assert [name for name in named if not (ROOT / name).exists()] == []


@pytest.mark.parametrize(
    ("block", "complaint"),
    [
        ("```\nprint(1)\n```", "no test can run"),
        ("    print(1)", "no test can run"),
        ("- An item\n\n  ~~~pycon\n  >>> 1\n  ~~~", "no test can run"),
        ("```text\nno example before it\n```", "no test can run"),
        ("```sh\nfalse\ntrue\n```", "failed"),
        ("```sh\necho 12\n```\n\n```text\n2\n```", "did not show"),
        ("<!-- raises: oops -->\n```sh\necho oops\n```", "did not fail"),
        ("```toml\nmodle = 'x'\n```", "no such setting"),
    ],
)
async def test_a_block_that_cannot_run_or_is_untrue_is_noticed(provider, tmp_path, block, complaint):
    (example,) = examples_of(block, "page.md")
    with pytest.raises((AssertionError, ValueError), match=complaint):
        await Reader(tmp_path, provider, None).follow(example)


def test_an_ellipsis_stands_for_part_of_one_line():
    assert missing(["a ... d", "a ... e"], "a b  c d\ne\n") == ["a ... e"]
