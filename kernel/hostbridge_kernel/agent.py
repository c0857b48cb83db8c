"""What is different in a kernel whose cells a model writes."""

import asyncio
import os
import sys
import threading
from typing import Any

from hostbridge_protocol import keeping, packets, tracebacks, values
from hostbridge_protocol.client import CellApi, Finished
from hostbridge_protocol.keeping.variables import Variables

from . import figures, shell_commands
from .loops import aside


def adapt(shell: Any, api: CellApi) -> None:
    def after_cell(result: Any) -> None:
        if result and result.error_in_exec and Finished.within(result.error_in_exec):
            result.error_in_exec = None
        if result:  # IPython's name for this cell's source, of which there would be one more each time
            shell.user_ns.pop(f"_i{result.execution_count}", None)
        api.restore_names(shell.user_ns, result.info.raw_cell if result else "")

    # IPython's own `exit` lets the cell run on, and ends the kernel some time after it.
    shell.user_ns.update(context=None, exit=sys.exit, quit=sys.exit)
    _serve_operations(shell, Variables(api, shell.user_ns))
    shell.events.register("post_run_cell", after_cell)
    shell.set_custom_exc((BaseException,), _show_own_frames)
    shell_commands.install(shell)
    figures.install(shell)
    _format_plain_values_at_once(shell.display_formatter)
    allow_nested_loops()
    report = threading.excepthook
    threading.excepthook = lambda hook: None if hook.exc_type is Finished else report(hook)


def _serve_operations(shell: Any, variables: Variables) -> None:
    kernel = shell.kernel
    execute = kernel.do_execute

    async def do_execute(code: str, *arguments: Any, **options: Any) -> Any:
        variables.note(code)
        return await execute(code, *arguments, **options) | variables.after_cell()

    def operate(stream: Any, ident: list[bytes], message: dict[str, Any]) -> None:
        reply = variables.operate(values.unpack(*packets.decode(bytes(message["buffers"][0]))[2:]))
        kernel.session.send(stream, keeping.REPLY, {}, message, ident, [packets.encode(0, 0, *values.pack(reply))])

    kernel.do_execute = do_execute
    kernel.shell_handlers[keeping.REQUEST] = operate
    shell.register_magic_function(lambda handle: variables.take_context(handle), "line", "fetch_context")


def _format_plain_values_at_once(formatter: Any) -> None:
    """Asking each of a dozen formatters in turn is a seventh of a small cell's time."""
    in_every_form, as_text = formatter.format, formatter.formatters["text/plain"]

    def formatted(value: Any, *rest: Any, **options: Any) -> Any:
        is_plain = type(value) in (bool, int, float, str) and not rest and not any(options.values())
        if is_plain and (text := as_text(value)) is not None:
            return {"text/plain": text}, {}
        return in_every_form(value, *rest, **options)

    formatter.format = formatted


def _show_own_frames(shell: Any, kind: type[BaseException], error: BaseException, traceback: Any, **_: Any) -> None:
    def name_of(file: str) -> str | None:
        if cell := shell.compile.format_code_name(file):
            return f"<cell {cell[1].strip('In[]')}>"
        if file.startswith("<cell "):  # a function that was loaded from a save
            return file
        return os.path.relpath(file, home) if file.startswith(f"{home}/") else None

    home = os.path.expanduser("~")  # its scratch folder, where it may have written modules
    if not Finished.within(error):
        lines = "".join(tracebacks.own_frames(error, name_of).format()).splitlines()
        shell._showtraceback(kind, error, lines)


def allow_nested_loops() -> None:
    """Models write scripts, which start a loop. Here the kernel's is running already, so it steps aside."""
    run, run_until_complete = asyncio.run, asyncio.BaseEventLoop.run_until_complete

    def nested_run(main: Any, **options: Any) -> Any:
        return aside(lambda: run(main, **options))

    def nested_until_complete(loop: asyncio.BaseEventLoop, future: Any) -> Any:
        if loop.is_running() and asyncio.iscoroutine(future):
            return nested_run(future)
        return aside(lambda: run_until_complete(loop, future))

    vars(asyncio)["run"] = nested_run
    setattr(asyncio.BaseEventLoop, "run_until_complete", nested_until_complete)  # noqa: B010
