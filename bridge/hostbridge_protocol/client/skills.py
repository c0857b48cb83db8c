"""A runtime's skills: an agent's copies of their folders, and their Python, importable with no install step."""

import ast
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..errors import HostError, describe
from .requests import Client

COPIES = "_skills"  # in an agent's working folder

_BESIDE = "_beside_"  # with a skill's module, the package of the files that lie beside it
_USES_ONE = re.compile(rf"\b{COPIES}\b|\bskills\.read\b")
_DATA = (bool, int, float, str, bytes, tuple, list, dict, set, frozenset, re.Pattern)


class _CallableModule(types.ModuleType):
    """A skill that has `run`: calling the module calls that."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.run)


class _OwnImports(ast.NodeTransformer):
    """`import utils` in a skill means its own utils.py, whatever another skill or the caller has by that name."""

    def __init__(self, entry: Path, module: str) -> None:
        self._entry = entry.parent if entry.name == "__init__.py" else entry
        self._package = _BESIDE + module

    def _is_own(self, name: str) -> bool:
        path = self._entry.with_name(top := name.partition(".")[0])
        is_there = path.with_suffix(".py").is_file() or any(path.glob("*.py"))
        return is_there and top != self._entry.stem and top not in sys.stdlib_module_names

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        if not node.level and node.module and self._is_own(node.module):
            node.module = f"{self._package}.{node.module}"
        return node

    def visit_Import(self, node: ast.Import) -> list[ast.AST]:
        made: list[ast.AST] = []
        for alias in node.names:
            if self._is_own(alias.name):
                bound = alias.asname or alias.name.partition(".")[0]
                names = [alias.name] if alias.asname else [alias.name, bound]  # `import a.b` loads a.b and binds a
                made.append(ast.Import([ast.alias(f"{self._package}.{name}", bound) for name in names]))
            else:
                made.append(ast.Import([alias]))
        return [ast.fix_missing_locations(ast.copy_location(one, node)) for one in made]


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, imports: _OwnImports, earlier: types.ModuleType | None) -> None:
        super().__init__(name, path)
        self._imports = imports
        self._earlier = earlier

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType | None:
        """At a reload it is the same object, so that existing references see the edit."""
        if self._earlier:
            vars(self._earlier).clear()
            vars(self._earlier).update(vars(types.ModuleType(spec.name)))
        return self._earlier

    def get_code(self, fullname: str) -> types.CodeType:
        # Never from cached bytecode, which misses an edit made within the same second.
        tree = self._imports.visit(ast.parse(self.get_data(self.path), self.path))
        code: types.CodeType = compile(tree, self.path, "exec", dont_inherit=True)
        return code

    def exec_module(self, module: types.ModuleType) -> None:
        super().exec_module(module)
        if "." not in module.__name__:
            module.__class__ = _CallableModule if callable(vars(module).get("run")) else types.ModuleType


class SkillFinder:
    """A person's kernel is told each skill's folder. An agent's runtime fetches a copy when one is first used."""

    def __init__(self, client: Client) -> None:
        self.fetched: list[str] = []
        self._client = client
        self._skills: dict[str, dict[str, Any]] = {}
        self._modules: dict[str, dict[str, Any]] = {}
        self._earlier: dict[str, types.ModuleType] = {}
        self._copies = Path()

    def install(self, skills: list[dict[str, Any]]) -> None:
        self._skills = {skill["name"]: skill for skill in skills}
        self._modules = {skill["module"]: skill for skill in skills if skill.get("module")}
        if skills and "folder" not in skills[0]:
            self._copies = Path(COPIES).absolute()
        if self._modules and self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), self)

    def before_cell(self, source: str) -> None:
        """A cell that reads a skill or looks into its folder finds the files there, and so do its subprocesses."""
        if self._skills and _USES_ONE.search(source):
            words = set(re.findall(r"[\w-]+", source))
            self.fetch([name for name in self._skills if name in words] or self._skills)

    def fetch(self, names: Iterable[str]) -> None:
        for name in names:
            try:
                if name in self._skills:
                    self._folder(self._skills[name])
            except (HostError, OSError) as error:
                print(f"The files of the skill {name} could not be copied here: {error}", file=sys.stderr)

    def reload(self, namespace: dict[str, Any]) -> list[str]:
        """Run each imported skill again, and renew what `namespace` took from one. Returns what stays as it was."""
        loaded = {name: one for name, one in sys.modules.copy().items() if _is_a_skills(name, one)}
        before = {name: dict(vars(module)) for name, module in loaded.items()}
        importlib.invalidate_caches()
        problems = []
        for skill in dict.fromkeys(map(_skill_of, loaded)):
            if problem := self._renew(skill, {name: one for name, one in loaded.items() if _skill_of(name) == skill}):
                problems.append(problem)
        for variable, value in list(namespace.items()):
            defined = value if isinstance(value, type | types.FunctionType) else type(value)
            home, name = defined.__module__, defined.__name__
            now = getattr(sys.modules.get(home), name, None) if home in before else defined
            if now is defined or variable.startswith("_") or before[home].get(name) is not defined:
                continue
            if now and value is defined:
                namespace[variable] = now
            else:
                problems.append(f"the variable `{variable}` still has the old code of {name}")
        return problems + [problem for name, held in before.items() for problem in _old_values(name, held, namespace)]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        skill = self._modules.get(_skill_of(name))
        if skill is None:
            return None
        entry = self._folder(skill) / skill["entry"]
        if path is None and name.startswith(_BESIDE):
            package = importlib.machinery.ModuleSpec(name, None, is_package=True)
            package.submodule_search_locations = [str(entry.parents[entry.name == "__init__.py"])]
            return package
        if path is None:
            origin = str(entry)
        elif (spec := importlib.machinery.PathFinder.find_spec(name, path)) and (spec.origin or "").endswith(".py"):
            origin = str(spec.origin)
        else:
            return None
        loader = _Loader(name, origin, _OwnImports(entry, skill["module"]), self._earlier.get(name))
        return importlib.util.spec_from_file_location(name, origin, loader=loader)

    def _renew(self, skill: str, modules: dict[str, types.ModuleType]) -> str | None:
        """All of one skill's modules, or none."""
        contents = {name: dict(vars(module)) for name, module in modules.items()}
        for name in modules:
            del sys.modules[name]
        if skill not in self._modules:
            return f"the skill module {skill} is gone, and variables that hold it keep its old code"
        self._earlier = modules
        try:
            for name, held in contents.items():
                if name == skill or os.path.exists(held.get("__file__") or ""):
                    importlib.import_module(name)
        except (Exception, SystemExit) as error:
            for name, module in modules.items():
                vars(module).clear()
                vars(module).update(contents[name])
            sys.modules.update(modules)
            return f"{skill} keeps its old code: {describe(error)}{_place(error, self._modules[skill]['folder'])}"
        finally:
            self._earlier = {}
        return None

    def _folder(self, skill: dict[str, Any]) -> Path:
        if "folder" not in skill:
            folder = self._copies / skill["name"]
            for name, content in self._client.host_request_sync("skills.files", {"name": skill["name"]}).items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                mode = 0o777 if content.startswith((b"#!", b"\x7fELF")) else 0o666
                with open(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
                    file.write(content)
            skill["folder"] = str(folder)
            self.fetched.append(skill["name"])
            sys.path.append(str(folder))  # last, for examples such as `from scripts.util import x`
            importlib.invalidate_caches()
        return Path(skill["folder"])


def _skill_of(module: str) -> str:
    return module.partition(".")[0].removeprefix(_BESIDE)


def _is_a_skills(name: str, module: object) -> bool:
    top = sys.modules.get(name.partition(".")[0])
    is_loaded = isinstance(inspect.getattr_static(top, "__loader__", None), _Loader)
    return isinstance(module, types.ModuleType) and (is_loaded or name.startswith(_BESIDE))


def _old_values(module: str, held: dict[str, Any], namespace: dict[str, Any]) -> Iterator[str]:
    """Such as `from skill import RATE`. They are not renewed: the person may have set one to the same value."""
    now = vars(sys.modules[module]) if module in sys.modules else held
    for name, old in held.items():
        is_taken = name in namespace and namespace[name] is old and type(old) in _DATA and not name.startswith("_")
        if is_taken and repr(now.get(name)) != repr(old):
            yield f"`{name}` has changed in {module.removeprefix(_BESIDE)}, and the variable has not; import it again"


def _place(error: BaseException, folder: str) -> str:
    import traceback

    own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(folder)]
    return f" ({own[-1].filename}, line {own[-1].lineno})" if own and not isinstance(error, SyntaxError) else ""


def portable(skills: Any) -> Any:
    """The `skills` option for the host, whose working folder may be another."""
    if isinstance(skills, str | os.PathLike):
        skills = [skills]
    if not isinstance(skills, list | tuple):
        return skills

    def is_folder(one: Any) -> bool:
        return isinstance(one, os.PathLike) or (isinstance(one, str) and ("/" in one or one in (".", "..", "~")))

    return [os.path.abspath(os.path.expanduser(one)) if is_folder(one) else one for one in skills]
