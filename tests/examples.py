"""Reads the examples out of the docs, and follows a page as its reader would. CONTRIBUTING.md has the rules."""

import ast
import asyncio
import contextlib
import io
import json
import os
import re
import runpy
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

from jupyter_client.manager import start_new_async_kernel
from markdown_it import MarkdownIt

from hostbridge.config import sources
from model_server import KEY, Refuse, Say
from support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])

_NOTE = re.compile(r"(?s)<!-- (setup|model|raises): (.*?) -->")
_FILE_NAME = re.compile(r"# ([\w/.-]+\.(?:py|toml))\n")
_LOCAL_SERVER = re.compile(r"http://(?:localhost|127\.0\.0\.1):\d+/v1")


@dataclass
class Example:
    place: str
    language: str
    code: str
    notes: dict = field(default_factory=dict)
    shown: list = field(default_factory=list)  # the lines of the text block after it

    @property
    def expected(self):
        return re.findall(r"# prints: (.*)", self.code) + self.shown

    @property
    def kind(self):
        if self.language in ("python", "toml") and _FILE_NAME.match(self.code):
            return "file"
        if self.language == "python" and _is_program(self.code):
            return "program"
        return {"python": "cell", "ipython": "cell"}.get(self.language, self.language)


def _is_program(code):
    try:
        compile(code, "example", "exec")
    except SyntaxError:  # as with an `await` at the top
        return False
    imports = (node.module for node in ast.parse(code).body if isinstance(node, ast.ImportFrom))
    return "hostbridge" in imports or "asyncio.run(" in code


def examples_of(text, name):
    """Every block of code: fenced or indented, also in a list or a quotation. The site's directives are not code."""
    found, notes, follows = [], {}, False
    for token in MarkdownIt().parse(text):
        if token.type == "html_block":
            notes |= dict(_NOTE.findall(token.content))
        elif token.type == "heading_open":
            follows = False
        elif token.type == "fence" and token.info == "text" and follows:
            found[-1].shown += filter(str.strip, token.content.splitlines())
        elif token.type in ("fence", "code_block") and token.info not in ("{toctree}", "{eval-rst}"):
            found.append(Example(f"{name}:{token.map[0] + 1}", token.info, token.content, notes))
            notes, follows = {}, True
    return found


def missing(expected, output):
    """The lines that the output lacks. `...` stands for anything, and the width of a space does not matter."""

    def pattern(line):
        body = ".*".join(r"\s+".join(map(re.escape, part.split())) for part in line.split("..."))
        return rf"(?m)^\s*{body}\s*$"

    return [line for line in expected if not re.search(pattern(line), output)]


class Notebook:
    """The installed kernel, under a frontend whose person says yes and has the scripted server's key."""

    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    @classmethod
    async def start(cls, folder, environment):
        return cls(*await start_new_async_kernel(kernel_name="hostbridge", cwd=str(folder), env=environment))

    async def close(self):
        self.client.stop_channels()
        await self.manager.shutdown_kernel(now=True)

    async def run(self, code):
        """Whether the cell succeeded, and all that it showed."""
        texts = []

        def on_output(message):
            content = message["content"]
            if message["msg_type"] == "error":
                texts.append(f"{content['ename']}: {content['evalue']}\n")
            elif "data" in content:
                texts.append(f"{content['data'].get('text/plain', '')}\n")
            else:
                texts.append(content.get("text", ""))

        def on_input(message):
            texts.append(f"{message['content']['prompt']}\n")
            self.client.input(KEY if message["content"]["password"] else "y")

        reply = await self.client.execute_interactive(
            code, output_hook=on_output, stdin_hook=on_input, allow_stdin=True, timeout=120
        )
        return reply["content"]["status"] == "ok", "".join(texts)


def furnish(folder):
    """Leaves only the data that examples may count on."""
    for path in folder.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    shutil.copytree(ROOT / "notebooks/data", folder / "data")


class Reader:
    """Does what each example says, in `folder`. `notebook` is awaited for a kernel there, if a cell needs one."""

    def __init__(self, folder, server, notebook):
        self.folder, self.server, self.notebook = folder, server, notebook

    async def follow(self, example):
        assert hasattr(self, f"_{example.kind}"), f"{example.place}: no test can run a block of {example.language!r}"
        self.server.script = _script(example.notes.get("model"))
        if setup := example.notes.get("setup"):
            succeeded, output = await self._cell(setup)
            assert succeeded, f"{example.place}: its setup failed:\n{output}"
        code = _LOCAL_SERVER.sub(f"{self.server.url}/v1", example.code)
        succeeded, output = await getattr(self, f"_{example.kind}")(code)
        if error := example.notes.get("raises"):
            assert not succeeded and error in output, f"{example.place} did not fail with {error!r}:\n{output}"
        else:
            assert succeeded, f"{example.place} failed:\n{output}"
        assert not (lines := missing(example.expected, output)), f"{example.place} did not show {lines}:\n{output}"

    async def _cell(self, code):
        return await (await self.notebook()).run(code)

    async def _program(self, code):
        """In a thread of this process, which has already paid for the imports."""
        (file := self.folder / "example.py").write_text(code)
        with contextlib.chdir(self.folder), contextlib.redirect_stdout(io.StringIO()) as output:
            await asyncio.to_thread(runpy.run_path, str(file), run_name="__main__")
        return True, output.getvalue()

    async def _sh(self, code):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        pipes = {"stdin": asyncio.subprocess.DEVNULL, "stdout": asyncio.subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(
            "bash", "-euc", f"exec 2>&1\n{code}", cwd=self.folder, env=os.environ | {"PATH": path}, **pipes
        )
        output, _ = await process.communicate()
        return process.returncode == 0, output.decode()

    async def _file(self, code):
        (file := self.folder / _FILE_NAME.match(code)[1]).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(code)
        if file.suffix == ".toml":
            sources.load(file)
        else:
            compile(code, file, "exec")
        return True, ""

    async def _toml(self, code):
        return await self._file(f"# example.toml\n{code}")

    async def _json(self, code):
        json.loads(code)
        return True, ""


def _script(expression):
    """What the model says: an expression of `asked`. If that gives a list, its items are said one after another."""
    calls = 0

    def script(asked):
        nonlocal calls
        calls += 1
        replies = eval(expression or "[]", {"asked": asked, "Say": Say})
        if not isinstance(replies, list):
            return replies
        if calls > len(replies):
            return Refuse(400, f"the example's `model:` comment has no reply {calls}, to: {asked.last}")
        return replies[calls - 1]

    return script
