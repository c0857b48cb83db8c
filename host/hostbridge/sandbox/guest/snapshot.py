"""What happens once, while the guest is built: only modules imported here are in its memory image.

During the build the standard library is the folder /python and /0 is writable. A running guest sees
/0/root as /, where `python` is a zip archive, so every module's path stays true.
"""

import array
import contextlib
import functools
import gc
import importlib
import importlib.util
import itertools
import linecache
import marshal
import os
import sys
import types
import zipfile
import zipimport
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_ROOT = Path("/0/root")
_FROZEN_HOME = "/python/lib/python3.14/"
_USUAL_HEAP = 48 << 20
_MOST_HOLES = 50_000
_KEPT: list[object] = []
_LEFT_OUT = {"__pycache__", "idlelib", "turtledemo", "ensurepip", "site-packages", "config-3.14-wasm32-wasi"}
# A late import costs 20 to 100 ms in every Run; a module in the image costs nothing until it is touched.
_COMMON = """
    _strptime abc argparse array ast asyncio atexit base64 binascii bisect calendar cmath codecs collections
    colorsys concurrent.futures configparser contextlib contextvars copy csv dataclasses datetime decimal
    difflib dis doctest email email.message email.mime.multipart email.mime.text email.parser email.policy
    email.utils encodings.ascii encodings.cp1252 encodings.cp437 encodings.idna encodings.latin_1
    encodings.unicode_escape encodings.utf_16 encodings.utf_16_be encodings.utf_16_le encodings.utf_32
    encodings.utf_8_sig enum filecmp fileinput fnmatch fractions functools getopt gettext glob graphlib gzip
    hashlib heapq hmac html html.parser http http.cookies importlib.resources inspect io ipaddress itertools
    json keyword linecache locale logging math mimetypes numbers operator pathlib pickle platform plistlib
    pprint queue quopri random re reprlib sched secrets shlex shutil sqlite3 statistics string struct
    sysconfig tarfile tempfile textwrap threading time timeit tokenize tomllib traceback types typing
    unicodedata unittest unittest.mock urllib.parse uuid warnings wave weakref xml.dom.expatbuilder
    xml.dom.minidom xml.etree.ElementTree xml.sax.saxutils zipfile zlib zoneinfo zoneinfo._common tzdata
    tzdata.zoneinfo importlib.resources._adapters importlib.readers _pylong _colorize
    hostbridge_protocol.keeping.pickling
"""


def export_library() -> None:
    """Write the standard library and the time zones out, compiled, for imports that come late."""
    if (_ROOT / "python").exists():  # kept from an earlier build
        return
    with zipfile.ZipFile(_ROOT / "python", "w") as archive:
        for base, top in ((Path("/python"), ""), (Path("/0"), "tzdata")):
            for folder, folders, files in os.walk(base / top):
                folders[:] = sorted(set(folders) - _LEFT_OUT)
                for path in sorted(Path(folder, name) for name in files):
                    _export(archive, str(path.relative_to(base)), path.read_bytes())


def _export(archive: zipfile.ZipFile, name: str, data: bytes) -> None:
    if not name.endswith(".py"):
        archive.writestr(name, data)
        return
    archive.writestr(name, data, zipfile.ZIP_DEFLATED)  # only `inspect` and tracebacks read the source
    code = marshal.dumps(compile(data, f"/python/{name}", "exec", dont_inherit=True))
    unchecked_hash = (1).to_bytes(4, "little") + bytes(8)
    archive.writestr(f"{name}c", importlib.util.MAGIC_NUMBER + unchecked_hash + code)


def import_common_modules() -> None:
    for name in _COMMON.split():
        importlib.import_module(name)
    # First uses that compile patterns or load tables.
    modules = sys.modules
    modules["datetime"].datetime.strptime("2024-01-02", "%Y-%m-%d")
    modules["sysconfig"].get_config_vars()
    modules["mimetypes"].init([])
    modules["string"].Template("$a").substitute(a=1)
    modules["urllib.parse"].quote("a b")
    modules["argparse"].ArgumentParser(prog="a").parse_args([])
    with contextlib.closing(modules["sqlite3"].connect(":memory:")) as database:
        database.execute("select 1")


def use_exported_library() -> None:
    internals = vars(zipimport)
    entries = internals["_read_directory"](str(_ROOT / "python"))
    internals["_zip_directory_cache"]["/python"] = {
        name: entry and (f"/python/{name}", *entry[1:]) for name, entry in entries.items()
    }
    for name, module in sys.modules.items():
        if name.partition(".")[0] == "tzdata":
            module.__path__ = [f"/python/{name.replace('.', '/')}"]
        _load_from_archive(module)
    sys.path[:] = ["/python", "/packages", ""]
    sys.modules[__name__.partition(".")[0]].__path__ = ["/packages/_hostbridge"]  # where `packaged` may be
    sys.path_importer_cache.clear()
    sys.dont_write_bytecode = True
    os.environ.clear()


def _load_from_archive(module: types.ModuleType) -> None:
    """A module's source, resources and submodules are in the archive from now on."""
    spec, file = module.__spec__, vars(module).get("__file__") or ""
    if spec and spec.origin == "frozen" and file:
        # Its code names no file, and it looks for one where an installed CPython would have it.
        module.__file__ = file = file.replace(_FROZEN_HOME, "/python/")
        name = file.removeprefix("/python/").removesuffix(".py").replace("/", ".")
        linecache.cache[f"<frozen {name}>"] = linecache.cache[file] = (lambda: _archive("").get_data(file).decode(),)
        return
    place = next(iter(vars(module).get("__path__", ())), file)
    if place.startswith("/python/"):
        module.__loader__ = _archive(os.path.dirname(place.removeprefix("/python/")))
        if spec:
            spec.loader = module.__loader__


@functools.cache
def _archive(folder: str) -> Any:
    loader: Any = zipimport.zipimporter.__new__(zipimport.zipimporter)
    loader.archive, loader.prefix = "/python", folder and f"{folder}/"
    return loader


def take_census(file: str) -> None:
    """List every mortal object for the builder to make immortal. Each is kept, so that the list stays true."""
    gc.unfreeze()
    gc.collect()
    is_immortal = vars(sys)["_is_immortal"]
    # A byte for each place where malloc can put an object: a set of addresses would swell the image.
    seen = bytearray(_USUAL_HEAP // 16)
    start = len(_KEPT)

    def keep(items: Iterable[object]) -> None:
        for item in items:
            if (place := id(item) // 16) >= len(seen):
                seen.extend(bytes(place))
            if not seen[place] and not is_immortal(item):
                seen[place] = 1
                _KEPT.append(item)

    keep(gc.get_objects())
    for item in itertools.islice(_KEPT, start, None):
        keep([*gc.get_referents(item), type(item)])
        if isinstance(item, dict):
            keep(dict.keys(item))  # the collector skips keys that are all str
        elif isinstance(item, types.CodeType):
            keep([item.co_consts, item.co_names, item.co_filename, item.co_qualname])
    seen.clear()
    numbers = array.array(
        "I", (id(part) for item in itertools.islice(_KEPT, start, None) for part in (item, type(item)))
    )
    Path(file).write_bytes(numbers)


def fill_holes() -> None:
    """Use up the heap's scattered free blocks, so that what a Run allocates lies on few pages."""
    gc.collect()  # which also empties the interpreter's own free lists
    fillers: list[object] = [None] * _MOST_HOLES
    _KEPT.append(fillers)
    top, count = max(map(id, _KEPT)), 0
    for size in (1 << 16, 1 << 12, 1 << 10, *range(508, 2, -16)):
        while count < _MOST_HOLES and id(filler := bytes(size)) < top:
            fillers[count] = filler
            count += 1
