"""The `sitecustomize` of every Python that a confined process starts. It imports nothing of ours."""

import contextlib
import importlib
import os
import sys


def prune_path() -> None:
    """Drop the folders that may not be listed, such as an editable install's project: pip stops at the first."""
    for entry in filter(None, sys.path[:]):
        try:
            os.scandir(entry).close()
        except OSError as error:
            if isinstance(error, PermissionError):
                sys.path.remove(entry)


if __name__ == "sitecustomize":
    sys.path.remove(os.path.dirname(__file__))
    prune_path()
    # The installation may have one of its own, which this one hid.
    _ours = sys.modules.pop(__name__)
    with contextlib.suppress(ImportError):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, _ours)
