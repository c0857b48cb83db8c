"""In an agent's kernel: figures and images become outputs that a model can be sent."""

import importlib.machinery
import sys
import types
from collections.abc import Callable
from typing import Any

from IPython.display import display

from hostbridge_protocol import pictures
from hostbridge_protocol.client.requests import Pending
from hostbridge_protocol.envelopes import Envelope


def install(shell: Any) -> None:
    publish, write_value = shell.display_pub.publish, shell.displayhook.write_format_data
    last_value: list[dict[str, Any]] = []

    def publish_fitted(data: Any, metadata: Any = None, *arguments: Any, **options: Any) -> None:
        if isinstance(data, dict):
            data = pictures.fitted(data)
        # A figure that is a cell's value is drawn once more when the cell ends.
        if not (last_value and data == last_value.pop()):
            publish(data, metadata, *arguments, **options)

    def write_fitted(data: dict[str, Any], metadata: Any = None) -> None:
        write_value(data := pictures.fitted(data), metadata)
        last_value[:] = [data] if "image/png" in data else []

    def show_event(pending: Pending, event: Envelope) -> None:
        if event.get("kind") == pictures.EVENT:
            publish_fitted(pictures.bundle_of(event["data"]))

    shell.display_pub.publish, shell.displayhook.write_format_data = publish_fitted, write_fitted
    shell.events.register("pre_run_cell", lambda info: last_value.clear())
    shell.kernel.transport.on_event = show_event
    # The inline backend does this too, but only once it is chosen.
    shell.display_formatter.formatters["image/png"].for_type_by_name("matplotlib.figure", "Figure", _drawn)
    _after_import("matplotlib.backend_bases", _show_under_any_backend)
    # PIL would rather start a viewer, if the machine has one.
    _after_import("PIL.ImageShow", lambda module: module.register(module.IPythonViewer, 0))


def _drawn(figure: Any) -> Any:
    from IPython.core.pylabtools import print_figure

    return print_figure(figure, "png", base64=True)


def _show_under_any_backend(module: types.ModuleType) -> None:
    """Models choose Agg from habit, and its `show` does nothing. Here it does as in a notebook."""

    def show(manager: Any) -> None:
        display(manager.canvas.figure)
        sys.modules["matplotlib._pylab_helpers"].Gcf.destroy(manager)

    module.FigureManagerBase.show = show


def _after_import(name: str, change: Callable[[types.ModuleType], None]) -> None:
    """Importing matplotlib ahead would cost every agent half a second. With `agents.imports` it is there already."""
    if name in sys.modules:
        change(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, change))


class _AfterImport:
    def __init__(self, name: str, change: Callable[[types.ModuleType], None]) -> None:
        self._name = name
        self._change = change

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == self._name else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: types.ModuleType) -> None:
                execute(module)
                self._change(module)

            vars(spec.loader)["exec_module"] = exec_module
        return spec
