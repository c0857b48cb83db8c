"""`%%chat` and `%chat`: a conversation with a model, a cell at a time."""

import keyword
import shlex
import shutil
from pathlib import Path
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class
from IPython.core.magic_arguments import MagicArgumentParser

from hostbridge_protocol import attachments, contexts
from hostbridge_protocol.client.blocking import blocking, outcome
from hostbridge_protocol.client.child import uploaded
from hostbridge_protocol.client.options import as_kwargs
from hostbridge_protocol.client.requests import Client, Pending
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.text import one_line, plain, without_surrogates

from . import flags
from .cells import Cells
from .here import Here
from .magics import as_shown
from .outputs import Outputs
from .questions import Questions

_DEFAULT = "chat"


def _parser(program: str, first: str, *switches: str) -> MagicArgumentParser:
    parser = MagicArgumentParser(prog=program)
    parser.add_argument(first, nargs="*")
    for switch in switches:
        parser.add_argument(switch, action="store_true")
    parser.add_argument("--name")
    return parser


@magics_class
class ChatMagics(Magics):
    shell: Any

    def __init__(self, shell: Any, client: Client, cells: Cells, outputs: Outputs, questions: Questions) -> None:
        super().__init__(shell)
        self._client = client
        self._request = client.host_request_sync
        self._outputs = outputs
        self._here = Here(shell, client, cells, outputs, questions)
        self._last = _DEFAULT  # the conversation that `%chat` means
        self._seen: dict[str, int] = {}  # how many of the person's cells had run at each conversation's last turn
        self._tools: dict[str, list[str]] = {}  # the names after each conversation's last `--tools`

    @line_cell_magic
    def chat(self, line: str, cell: str | None = None) -> Any:
        """Talk with a model that runs code in a runtime of its own, and keeps its history and variables.

        %%chat [VARIABLE ...] [-o NAME] [--name N] [--new] [--model M] [--cells] [--here]
            The cell's text is the next message. The model gets a copy of each VARIABLE, and nothing else of yours.
            -o NAME    the variable that gets the answer
            --name N   another conversation than the usual one
            --new      begin anew
            --model M  the model from now on
            --cells    also show it the cells that you have run since its last turn, with their outputs
            --here     run its code in this kernel, among your variables, each cell after your yes
            --tools F,G  functions of yours that it may call; this and the next five hold from now on
            --instructions TEXT, --sub-model M, --temperature T, --max-turns N, --budget usd=0.5

        %chat get NAME ...   copy its variables into this kernel, or its files into this folder
        %chat keep           put the code of its last turn into a new cell
        %chat resume [ID]    go on with a stored conversation, by default this folder's last
        %chat list           this folder's stored conversations
        Each takes --name N; without it, get and keep mean the conversation that you last spoke to.
        """
        if cell is not None:
            parser = _parser("%%chat", "variables", "--new", "--cells", "--here")
            parser.add_argument("-o", "--out")
            parser.add_argument("--model")
            for flag, settings in flags.FLAGS.items():
                parser.add_argument(flag, **settings)
            return self._send(parser.parse_intermixed_args(_words(line)), cell.strip())
        options = _parser("%chat", "words").parse_intermixed_args(_words(line))
        match options.words:
            case ["get", *names] if names:
                self._get(options.name or self._last, [name for word in names for name in word.split(",") if name])
            case ["keep"]:
                self.shell.set_next_input(self._about(options.name or self._last, "chat.code"))
            case ["resume", *ids] if len(ids) < 2:
                stored = self._request("chat.resume", {"id": next(iter(ids), None), "name": options.name})
                self._last = stored["name"]
                how = "%%chat" if self._last == _DEFAULT else f"%%chat --name {self._last}"
                print(plain(f"Resumed the conversation {_title(stored)}. Go on with {how}."))
            case ["list"]:
                lines = [f"{one['id']}  {one['name']}  {_title(one)}" for one in self._request("chat.list")]
                print(plain("\n".join(lines)) or "No conversation has been held in this folder.")
            case _:
                usage = "`%chat get NAME`, `%chat keep`, `%chat resume [ID]` or `%chat list`"
                raise UsageError(f"use {usage}. A message goes below a line with `%%chat`")
        return None

    def _send(self, options: Any, text: str) -> Any:
        names = [name for word in options.variables for name in word.split(",") if name]
        if missing := [name for name in names if name not in self.shell.user_ns]:
            hint = "the line with %%chat names variables, and the message goes below it"
            raise UsageError(f"there is no variable named {missing[0]!r}; {hint}")
        if options.out and (not options.out.isidentifier() or keyword.iskeyword(options.out)):
            raise UsageError(f"-o needs a variable's name, not {options.out!r}")
        if not text:
            raise UsageError("write the message below the line with %%chat")
        named, request = {name: self.shell.user_ns[name] for name in names}, blocking(self._client)
        payload = {"prompt": without_surrogates(text), "model": options.model}
        given = flags.options(options, self.shell.user_ns)
        if options.here:
            payload["here"] = {name: f"of type {_kind(value)}" for name, value in named.items()}
        else:
            payload["variables"] = outcome(uploaded(request, named))
        name = options.name or _DEFAULT
        opened = self._request("chat.open", {"name": name, "new": options.new, "model": options.model})
        self._last, agent_id, count = name, opened["id"], self._outputs.count
        if earlier := opened["earlier"]:
            print(plain(f"This is a new conversation. `%chat resume {earlier['id']}` goes on with {_title(earlier)}."))
        if options.tools:
            self._tools[agent_id] = flags.items(options.tools)
        elif (earlier_names := self._tools.get(agent_id)) and self.shell.user_ns.keys() >= set(earlier_names):
            given["tools"] = flags.tools(earlier_names, self.shell.user_ns)  # one may have been mended since
        payload["kwargs"] = outcome(as_kwargs(self._client, given)) or None
        if options.cells:
            payload["cells"], figures = self._outputs.since(self._seen.get(agent_id, 0))
            payload["images"] = attachments.encoded(figures)
        shown = Pending("chat.send", (b"", []), None)

        def on_event(event: Envelope) -> None:
            if event.get("kind") == "cell":
                self._here.serve(agent_id, event)
            else:
                self._client.transport.show(shown, event)

        reply = self._request("chat.send", {"target": agent_id, **payload}, on_event=on_event if options.here else None)
        self._seen[agent_id] = count
        answer = outcome(contexts.received(request, reply["answer"]))
        if (files := reply["files"]) and not options.out:
            listed = one_line(", ".join(files), 300)
            print(plain(f"It has saved {listed}. `%chat get {shlex.quote(files[0])}` copies that into your folder."))
        if options.out:
            self.shell.user_ns[options.out] = answer
        return as_shown(answer)

    def _get(self, conversation: str, names: list[str]) -> None:
        request = blocking(self._client)
        replies = {name: self._about(conversation, "rlm.get", name=name) for name in names if name.isidentifier()}
        self.shell.user_ns.update({name: outcome(contexts.received(request, one)) for name, one in replies.items()})
        for name in replies:
            print(f"{name}: {plain(_kind(self.shell.user_ns[name]))}")
        if others := [name for name in names if name not in replies]:
            files = outcome(contexts.received(request, self._about(conversation, "rlm.files")))
            for name in others:
                print(plain(f"{name}: copied to {_copy(name, files)}"))

    def _about(self, conversation: str, request: str, **payload: str) -> Any:
        try:
            self._request("rlm.status", {"target": conversation})
        except HostError as error:
            if error.code != "not_found":
                raise
            how = "begin one with `%%chat`, or go on with a stored one by `%chat resume`"
            raise UsageError(f"this kernel has no conversation named {conversation!r}; {how}") from None
        return self._request(request, {"target": conversation, **payload})


def _copy(name: str, files: list[Path]) -> Path:
    """Into the working folder, beside any file that has the name."""
    parts = Path(name).parts
    found = sorted((file for file in files if file.parts[-len(parts) :] == parts), key=lambda file: len(file.parts))
    if not found:
        raise UsageError(
            plain(f"the agent has no file {name!r}; it has {', '.join(one.name for one in files[:20]) or 'none'}")
        )
    target, number = Path(found[0].name), 1
    while target.exists() or target.is_symlink():
        target, number = Path(f"{found[0].stem}-{number + 1}{found[0].suffix}"), number + 1
    shutil.copyfile(found[0], target)
    return target.absolute()


def _words(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:
        raise UsageError("this line takes variables and options; a message goes below a line with `%%chat`") from None


def _title(stored: dict[str, str]) -> str:
    return f'"{stored["began_with"]}" (last active {stored["last_active"]})'


def _kind(value: Any) -> str:
    shape = getattr(value, "shape", None)
    size = f", of length {len(value):,}" if isinstance(value, str | bytes | list | dict | set | tuple) else ""
    return f"{type(value).__name__}{f', of shape {shape}' if isinstance(shape, tuple) and shape else size}"
