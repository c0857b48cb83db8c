"""A cell that an agent ran in confinement, as a cell of a notebook that runs to its end without that."""

from typing import Any

from hostbridge_protocol.views.agents import output_text, picture

from ..agents.script import until_it_stopped
from ..records.cells import Cell, Output

KERNELSPEC = {"name": "hostbridge", "display_name": "Python (hostbridge)", "language": "python"}

# Without the confinement or its limits these might not fail, and do what was refused.
_REFUSALS = ("PermissionError", "OSError", "HostError", "MemoryError", "ConnectionError", "URLError", "gaierror")


def runnable(code: str, cell: Cell) -> tuple[str, dict[str, Any]]:
    """Its source and its metadata."""
    refused = cell.error is not None and cell.error.type in _REFUSALS
    is_whole = cell.status == "ok" or (cell.status == "error" and not refused)
    may_fail = {"tags": ["raises-exception"]} if (is_whole and cell.error) or cell.finished else {}
    return code if is_whole else until_it_stopped(code, cell), may_fail


def harmless(output: Output) -> Output:
    """Of an agent's rich output, only the text and a raster figure."""
    if "data" not in output:
        return output
    data = dict(filter(None, [("text/plain", output_text(output)), picture(output)]))
    return {"output_type": "display_data", "data": data, "metadata": {}}
