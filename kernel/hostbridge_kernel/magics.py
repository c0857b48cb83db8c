"""`%%sandbox`, `%%ask`, `%host` and `%reload_skills`. Each blocks, so none needs `await`."""

import sys
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring
from IPython.display import display

from hostbridge_protocol import answers, contexts
from hostbridge_protocol.client import CellApi
from hostbridge_protocol.client.blocking import outcome
from hostbridge_protocol.client.options import as_kwargs
from hostbridge_protocol.client.rlm import ask as ask_agent
from hostbridge_protocol.envelopes import Envelope
from hostbridge_protocol.errors import HostError
from hostbridge_protocol.runs import RunResponse
from hostbridge_protocol.text import one_line, plain
from hostbridge_protocol.views.runs import run_bundle
from hostbridge_protocol.views.table import table_bundle

from . import flags


def _agent_options(magic: Any) -> Any:
    for flag, settings in reversed(flags.FLAGS.items()):
        magic = argument(flag, **settings)(magic)
    return magic


@magics_class
class HostMagics(Magics):
    shell: Any

    def __init__(self, shell: Any, api: CellApi) -> None:
        super().__init__(shell)
        self._api = api
        self._request = api.client.host_request_sync

    @magic_arguments()
    @argument("variables", nargs="*", help="variables to pass; the code reads them as inputs['name']")
    @argument("-o", "--out", default="result", help="the variable that gets the result (default: result)")
    @argument("-r", "--response", help="a variable that gets the whole RunResponse; a failure then does not raise")
    @argument("--schema", help="a variable holding a JSON Schema or a pydantic model for the result")
    @argument("--require", action="append", help="a requirement, such as native_extension")
    @cell_magic
    def sandbox(self, line: str, cell: str) -> None:
        """Run the cell in a fresh sandbox guest, and bind its result."""
        options = parse_argstring(self.sandbox, line)
        schema = options.schema and self._variable(options.schema)
        request = {
            "code": cell,
            "inputs": {name: self._variable(name) for name in options.variables},
            "output_schema": answers.json_schema(schema),
            "requirements": options.require,
        }
        response = RunResponse.from_dict(self._request("sandbox.run", request, on_event=_print_output))
        display(run_bundle(response.to_dict(), with_output=False, raised=not options.response), raw=True)
        if options.response:
            self.shell.user_ns[options.response] = response
        if response.error is None:
            self.shell.user_ns[options.out] = answers.typed(response.result, schema)
        elif not options.response:
            raise HostError(plain(response.error.summary()), response.error.code, response.effects)

    @magic_arguments()
    @argument("variables", nargs="*", help="one variable becomes the agent's context; several become a dict")
    @argument("-o", "--out", default="answer", help="the variable that gets the answer (default: answer)")
    @argument("--schema", help="a variable holding a JSON Schema or a pydantic model for the answer")
    @argument("--model")
    @argument("--runtime", choices=("kernel", "sandbox"))
    @argument("--skills", action="append", metavar="A,B", help="names or folders, in place of the configured ones")
    @_agent_options
    @cell_magic
    def ask(self, line: str, cell: str) -> Any:
        """Give the cell's text to a sub-agent as its task, and bind the answer."""
        options = parse_argstring(self.ask, line)
        schema = options.schema and self._variable(options.schema)
        given = {"model": options.model, "runtime": options.runtime, **flags.options(options, self.shell.user_ns)}
        if options.skills:
            given["skills"] = flags.items(options.skills)
        kwargs = outcome(as_kwargs(self._api.client, given, schema))
        named = {name: self._variable(name) for name in options.variables}

        async def request(name: str, payload: dict[str, Any]) -> Any:
            return self._request(name, payload | {"show": True} if name == "rlm.ask" else payload)

        if named:
            context = named if len(named) > 1 else named[options.variables[0]]
            kwargs["context_handle"] = outcome(contexts.upload(request, context))
        answer = outcome(ask_agent(request, cell.strip(), kwargs, schema))
        self.shell.user_ns[options.out] = answer
        return as_shown(answer)

    @line_magic
    def host(self, line: str) -> None:
        """Show what this session offers, and its usage so far. `%host rlm` shows only matching types."""
        status = self._request("host.status")  # first: it is answered in spite of a mistake, and has the warnings
        types = {name: entry for name, entry in self._request("host.describe")["types"].items() if line.strip() in name}
        display(table_bundle(types, status), raw=True)

    @line_magic
    def reload_skills(self, line: str) -> None:
        """Pick up edits to skills and handler files. Variables stay."""
        reply = self._request("host.reload")
        self._api.skills.install(reply["skills"])
        for problem in (*reply["problems"], *self._api.skills.reload(self.shell.user_ns)):
            print(plain(problem), file=sys.stderr)
        print(f"Handlers: {one_line(', '.join(reply['handlers']), 400) or 'none'}")
        print(f"Skills: {', '.join(skill['name'] for skill in reply['skills']) or 'none'}")

    def _variable(self, name: str) -> Any:
        if name not in self.shell.user_ns:
            raise UsageError(f"there is no variable named {name!r}")
        return self.shell.user_ns[name]


def as_shown(answer: Any) -> Any:
    """What a magic's cell ends on. A text is in the turn's display already."""
    if hasattr(answer, "_repr_html_") and (pandas := sys.modules.get("pandas")):
        # MathJax would take the agent's dollar signs for formulas, which can hold links and styles.
        with pandas.option_context("display.html.use_mathjax", False):
            return display(answer)
    return None if isinstance(answer, str) else answer


def _print_output(event: Envelope) -> None:
    if event.get("kind") == "output":
        print(
            plain(event["text"]),
            end="",
            file=sys.stderr if event["name"] == "stderr" else sys.stdout,
            flush=True,
        )
    elif event.get("kind") == "step":
        print(event["message"], file=sys.stderr, flush=True)
