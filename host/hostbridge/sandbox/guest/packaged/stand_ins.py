"""Stand-ins for standard modules that the guest lacks, for a package that imports one and may never use it.

The build rewrites such imports as calls of `module`. No stand-in is in `sys.modules`, so any other import still fails.
"""

import ast
import importlib
import sys
import types
from pathlib import Path
from typing import Any, NoReturn

from .guards import guarded_statements

_made: dict[str, Any] = {}
_OPERATORS = "index int float iter getitem lt le gt ge add radd sub rsub mul rmul and rand"


def module(name: str) -> Any:
    """Raises as the import would, if a package further up is trying this one out and has another way to go."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame:
        if _is_guarded(frame):
            return importlib.import_module(name)
        frame = frame.f_back
    if name not in _made:
        _made[name] = stand_in = types.ModuleType(name)
        vars(stand_in)["__getattr__"] = lambda attribute: _member(name, attribute)
    return _made[name]


def _is_guarded(frame: types.FrameType) -> bool:
    code: Any = frame.f_code
    in_a_package = code.co_filename.startswith("/packages/") and "/_hostbridge/" not in code.co_filename
    if not (in_a_package and code.co_exceptiontable):
        return False
    bodies = filter(None, map(guarded_statements, ast.walk(ast.parse(Path(code.co_filename).read_bytes()))))
    return any(body[0].lineno <= frame.f_lineno <= (body[-1].end_lineno or 0) for body in bodies)


def _member(owner: str, attribute: str) -> Any:
    """A class, since that can be a base, an annotation, a default, or what `isinstance` and `except` are given."""
    if attribute.startswith("__"):
        raise AttributeError(attribute)
    if (name := f"{owner}.{attribute}") not in _made:
        bases = (Exception,) if attribute.lower().endswith(("error", "exception")) else ()
        _made[name] = _Absent(attribute, bases, {"__module__": owner, "_stands_for": name})
    return _made[name]


class _Absent(type):
    _stands_for: str

    def __getattr__(cls, attribute: str) -> Any:
        if "_stands_for" not in vars(cls):  # a package's own subclass
            raise AttributeError(attribute)
        return _member(cls._stands_for, attribute)

    def __bool__(cls) -> bool:
        return "_stands_for" not in vars(cls)  # as in `if ssl.HAS_SNI`

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        return super().__call__(*arguments, **options) if Exception in cls.__mro__ else _refuse(cls)


def _refuse(stand_in: _Absent, *arguments: Any) -> NoReturn:
    name = stand_in._stands_for.partition(".")[0]
    try:
        importlib.import_module(name)
        why = f"the sandbox has only a part of {name}"
    except ImportError as error:
        why = str(error)
    raise ModuleNotFoundError(f"{stand_in._stands_for} cannot be used. {why}", name=name)


for _operator in _OPERATORS.split():
    setattr(_Absent, f"__{_operator}__", _refuse)
