"""Makes the session's skills importable, with no install step."""

import importlib
import importlib.machinery
import importlib.util
import inspect
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

from .requests import Client


class _CallableModule(types.ModuleType):
    """A skill that has `run`: calling the module calls that."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.run)


class _Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> types.CodeType:
        # Never from cached bytecode, which misses an edit made within the same second.
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: types.ModuleType) -> None:
        super().exec_module(module)
        if "." not in module.__name__:
            module.__class__ = _CallableModule if callable(vars(module).get("run")) else types.ModuleType


class SkillFinder:
    """A person's kernel is told each skill's folder. An agent's runtime fetches a copy at the first import."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._skills: dict[str, dict[str, Any]] = {}

    def install(self, skills: list[dict[str, Any]]) -> None:
        self._skills = {skill["module"]: skill for skill in skills if skill.get("module")}
        if self._skills and self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), self)

    def reload(self) -> dict[str, Exception]:
        """Run each imported skill again in place, so that existing references see the edit."""
        failures = {}
        loaded = [name for name, module in sys.modules.items() if isinstance(getattr(module, "__loader__", 0), _Loader)]
        for name in sorted(loaded, key=lambda name: -name.count(".")):
            try:
                importlib.reload(sys.modules[name])
            except Exception as error:
                failures[name] = error
        return failures

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        skill = self._skills.get(name.partition(".")[0])
        if skill is None:
            return None
        if path is None:
            origin = str(Path(skill.get("folder") or self._fetch(skill), skill["entry"]))
        elif (spec := importlib.machinery.PathFinder.find_spec(name, path)) and (spec.origin or "").endswith(".py"):
            origin = str(spec.origin)
        else:
            return None
        return importlib.util.spec_from_file_location(name, origin, loader=_Loader(name, origin))

    def _fetch(self, skill: dict[str, Any]) -> str:
        folder = tempfile.mkdtemp(prefix="skill-")
        for name, content in self._client.host_request_sync("skills.files", {"name": skill["name"]}).items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        skill["folder"] = folder
        return folder
