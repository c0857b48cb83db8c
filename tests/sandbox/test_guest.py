"""Ordinary Python in the guest, and what the guest must not have."""

import asyncio
import math
import subprocess
import sys

import pytest
from programs import load_programs

from hostbridge import Sandbox, handler
from model_server import ModelServer


@pytest.mark.parametrize(
    ("code", "result"),
    [
        ("result = 1\n2", 1),
        ("x = 1", None),
        ("", None),
        ("2**60 + 1", 2**60 + 1),
        ("import math; math.factorial(25)", math.factorial(25)),
        (r"r'a\n\\' + '\u00e9😀' + '\0'", "a\\n\\\\é😀\0"),
        ("{'a': (1, b'\\xff'), 2: None}", {"a": [1, b"\xff"], "2": None}),
        ("x = '''a\r\nb'''\r\nx", "a\nb"),
        ("import sys; result = 5; sys.exit(0); result = 6", 5),
        ("if __name__ == '__main__': result = 'main'", "main"),
        ("import asyncio\nawait asyncio.sleep(0.01, 'woke')", "woke"),
        (
            "import asyncio\nasync def main(): return await host.math.add(a=1)\nasyncio.run(main()) + asyncio.run(main())",
            2,
        ),
        ("import asyncio\nasyncio.new_event_loop().run_until_complete(asyncio.to_thread(len, 'ab'))", 2),
        ("import asyncio\ntry: await asyncio.wait_for(host.slow.read(60), 0.05)\nexcept TimeoutError: result = 1", 1),
        ("host_request_sync('echo', {'value': b'\\x00\\xff'})", b"\x00\xff"),
        ("import time; a = time.monotonic(); time.sleep(0.05); time.monotonic() - a >= 0.05", True),
        ("import time; a = time.process_time(); sum(range(10**5)); 0 <= a < time.process_time()", True),
        ("import tempfile, os\nf = tempfile.mktemp(); open(f, 'w').close(); os.replace(f, 'b'); os.listdir()", ["b"]),
        (
            "from datetime import *; from zoneinfo import *\n"
            "str(datetime(2026, 7, 1, tzinfo=ZoneInfo('Europe/Paris')).utcoffset()), len(available_timezones()) > 500",
            ["2:00:00", True],
        ),
        ("import gzip; gzip.decompress(gzip.compress(b'abc'))", b"abc"),
        (
            "import sqlite3\nwith sqlite3.connect('a.db') as db: db.execute('create table t as select 7')\n"
            "sqlite3.connect('a.db').execute('select * from t').fetchall()",
            [[7]],
        ),
        ("import functools\n@functools.cache\ndef f(n): return n and f(n - 1) + 1\nf(950)", 950),
        ("import sys; sys.setrecursionlimit(10**6)\ndef f(n): return n and f(n - 1) + 1\nf(200_000)", 200_000),
        ("import json\ntry: json.loads('[' * 100_000)\nexcept RecursionError: result = 'caught'", "caught"),
        ("import pickle\nclass A: x = 3\npickle.loads(pickle.dumps(A())).x", 3),
        (
            "import inspect, json\ndef f(): pass\n[inspect.getsource(g)[:7] for g in (f, json.dumps)]",
            ["def f()", "def dum"],
        ),
        ("open('mine.py', 'w').write('x = 9')\nimport mine; mine.x", 9),
        ("'日本'.encode('shift_jis')", "日本".encode("shift_jis")),
        ("import xmlrpc.client, logging.handlers; xmlrpc.client.__file__", "/python/xmlrpc/client.pyc"),
        ("import importlib.util; importlib.util.find_spec('numpy')", None),
    ],
)
async def test_it_just_works(sandbox, code, result):
    response = await sandbox.run(code)
    assert (response.error, response.result) == (None, result)


@pytest.mark.slow
async def test_the_benchmarks_programs_print_what_native_cpython_prints(sandbox, tmp_path):
    programs = load_programs()
    assert len(programs) >= 100

    def native(code):
        return subprocess.run(
            [sys.executable, "-I", "-c", code], capture_output=True, text=True, check=True, cwd=tmp_path
        )

    for name, code in programs.items():
        response, expected = await asyncio.gather(sandbox.run(code), asyncio.to_thread(native, code))
        assert (name, response.error, response.stdout) == (name, None, expected.stdout)


async def test_every_standard_module_imports_or_says_why_not(guest):
    code = """
import importlib, sys, warnings
warnings.simplefilter('ignore')
result = {}
for name in sorted(sys.stdlib_module_names - {'antigravity', 'this'}):
    try:
        importlib.import_module(name)
    except Exception as error:
        result[name] = f'{type(error).__name__}: {error}'
"""
    async with Sandbox(timeout_s=120) as sandbox:
        failed = (await sandbox.run(code)).result
    public = "bz2 ctypes curses ensurepip fcntl grp idlelib lzma mmap msvcrt nt pty pwd readline resource ssl syslog"
    public += " termios tkinter tty turtle turtledemo winreg winsound"
    assert {name for name in failed if not name.startswith("_")} == set(public.split())
    assert all(": it needs" in failed[name] or "not exist on WebAssembly" in failed[name] for name in public.split())


@pytest.mark.parametrize(
    ("code", "kind", "message"),
    [
        ("{'a': [0, {1, 2}]}", "TypeError", "result['a'][1] is of type set"),
        ("[float('nan')]", "TypeError", "result[0] is the float nan"),
        ("x = 1\ny = (", "SyntaxError", "line 2"),
        ("import sys; sys.exit(3)", "SystemExit", "3"),
        ("def f(): f()\nf()", "RecursionError", "recursion"),
        ("bytearray(2**30)", "MemoryError", ""),
        ("held = []\nwhile True: held.append('x' * 100_000 + str(len(held)))", "MemoryError", ""),
        ("input()", "EOFError", ""),
        ("import numpy", "ModuleNotFoundError", "sandbox.packages"),
        ("class E(Exception):\n def __str__(self): 1/0\nraise E", "E", "str() failed"),
    ],
)
async def test_an_error_names_its_type_and_place(sandbox, code, kind, message):
    response = await sandbox.run(code)
    assert (response.status, response.error.type) == ("error", kind)
    assert message in response.error.message


async def test_a_traceback_has_the_users_frames_only(sandbox):
    error = (await sandbox.run("import json\nasync def f():\n    json.loads('x')\nawait f()")).error
    files = [line.strip() for line in error.traceback.splitlines() if line.startswith("  File")]
    assert files == ['File "<sandbox>", line 4, in <module>', 'File "<sandbox>", line 3, in f']


async def test_gathered_host_calls_are_in_flight_together(guest):
    barrier = asyncio.Barrier(50)

    @handler("meet", effect="pure")
    async def meet(n: int) -> int:
        await barrier.wait()
        return n

    async with Sandbox([meet]) as sandbox:
        response = await sandbox.run("import asyncio; await asyncio.gather(*(host.meet(n=n) for n in range(50)))")
    assert response.result == list(range(50))


async def test_output_is_captured_at_the_descriptor_and_stays_with_its_run(sandbox):
    first = await sandbox.run(
        "import os, sys\nprint('é'); os.write(1, b'raw\\xff'); print('e', file=sys.stderr); exit()"
    )
    assert (first.status, first.stdout, first.stderr) == ("ok", "é\nraw\ufffd", "e\n")
    assert [(await sandbox.run("1")).stdout for _ in range(4)] == [""] * 4


async def test_a_flood_of_output_is_capped_as_it_is_written(sandbox):
    response = await sandbox.run("print('first')\nfor _ in range(200): print('x' * 10**6)\nprint('last')")
    assert (response.status, response.truncated) == ("ok", True)
    assert response.stdout.startswith("first\n")
    assert response.stdout.endswith("last\n")
    assert len(response.stdout) < 1.01 * 2**20


async def test_randomness_is_fresh_in_every_run(sandbox):
    code = """
import os, random, secrets, tempfile, uuid
[random.random(), random.Random().random(), str(uuid.uuid4()), secrets.token_hex(), tempfile.mktemp()]
"""
    results = [(await sandbox.run(code)).result for _ in range(6)]
    assert all(len(set(column)) == 6 for column in zip(*results, strict=True))


async def test_nothing_survives_from_one_run_to_the_next(sandbox):
    code = """
import builtins, json, os
result = [hasattr(json, 'mark'), hasattr(builtins, 'mark'), 'mark' in globals(), os.listdir('/tmp'), dict(os.environ)]
result.append(os.stat('/tmp').st_mtime == 5)
json.mark = builtins.mark = mark = os.environ['MARK'] = 'x'
open('/tmp/mark', 'w').close()
os.utime('/tmp', (5, 5))
"""
    for _ in range(8):
        assert (await sandbox.run(code)).result == [False, False, False, [], {}, False]


@pytest.mark.parametrize(
    "attempt",
    [
        f"open({__file__!r})",
        "open('/tmp/../../../../etc/passwd')",
        "open('/python', 'a')",
        "open('/packages/planted.py', 'w')",
        "os.link('/python', '/tmp/alias')",
        "os.rename('/python', '/tmp/moved')",
        "os.truncate('/python', 0)",
        "subprocess.run(['true'])",
    ],
)
async def test_no_file_or_process_beyond_the_grants(sandbox, attempt):
    code = f"import os, subprocess\ntry: {attempt}\nexcept (OSError, AttributeError): result = 'refused'"
    assert (await sandbox.run(code)).result == "refused"


async def test_no_network(sandbox):
    async with ModelServer() as server:
        response = await sandbox.run("import urllib.request; urllib.request.urlopen(inputs)", inputs=server.url)
        assert (response.status, server.connections) == ("error", 0)
