"""`%model`, `%trust` and `%approvals`: what only the person decides."""

import contextlib
import re
import sys
import time
from importlib.machinery import ModuleSpec
from types import FrameType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_magic, magics_class
from IPython.core.magic_arguments import argument, magic_arguments

from hostbridge_protocol.client import CellApi
from hostbridge_protocol.client.requests import Client
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import plain

from .questions import Questions

_POLL_S = 0.05
_USAGE = "use `%model NAME [--base-url URL] [--key]`. A key goes into the box that then appears"
_KEY_IN_LINE = re.compile(r"""--k(?:ey?)?(?:=|\s+(?!--)\S)|(?:^|[\s'"])sk-""")


@magics_class
class SettingsMagics(Magics):
    def __init__(self, shell: Any, client: Client, questions: Questions) -> None:
        super().__init__(shell)
        self._request = client.host_request_sync
        self._questions = questions

    @magic_arguments()
    @argument("name", nargs="?", help="such as anthropic:NAME, openai:NAME or ollama:NAME")
    @argument("--base-url", help="the address of a compatible server")
    @argument("--key", action="store_true", help="ask for the key, in a hidden box, even if the host has one")
    @line_magic
    def model(self, line: str) -> None:
        """Use this model until the kernel stops. With no name, show the present one."""
        line = re.sub(r"(?:^|\s)#.*", "", line)
        if _KEY_IN_LINE.search(line):  # it is neither repeated nor sent, since the host records a request's cell
            raise UsageError(f"{_USAGE}. If you have typed a key here, delete it: the notebook saves its cells")
        options, rest = self.model.parser.parse_known_args([word.strip("'\"") for word in line.split()])
        if rest:  # which may be a key too
            raise UsageError(_USAGE)
        if options.name or options.key or options.base_url:
            name = self._request("model.set", {"name": options.name, "base_url": options.base_url, "key": options.key})
        else:
            name = self._request("host.status")["model"]
        print(plain(f"Model: {name}") if name else "No model is set. Choose one, as in `%model anthropic:NAME`.")

    @line_magic
    def trust(self, line: str) -> None:
        """Show this folder's hostbridge.toml if it is new or edited, and apply it after your yes."""
        reply = self._request("host.trust")
        for problem in reply["problems"]:
            print(plain(problem), file=sys.stderr)
        print(plain(f"Configuration: {', '.join(reply['files']) or 'the defaults'}"))

    @line_magic
    def approvals(self, line: str) -> None:
        """Be asked about each call that a background task or an agent has left waiting for your approval."""
        while self._questions.waiting:
            time.sleep(_POLL_S)
        print("No call is waiting for your approval.")


class LateSkills:
    """The last finder. What a cell imports in vain may be a skill of a configuration that is not in force yet."""

    def __init__(self, shell: Any, api: CellApi) -> None:
        self._shell = shell
        self._api = api

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code.co_filename.startswith("<frozen importlib"):
            frame = frame.f_back
        if path is not None or frame is None or frame.f_globals is not self._shell.user_global_ns:
            return None
        with contextlib.suppress(HostError):
            self._api.client.host_request_sync("host.describe")  # any request has the host look at the file
        return self._api.skills.find_spec(name, None)
