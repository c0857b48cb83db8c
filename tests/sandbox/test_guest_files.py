"""Files and SQLite in the guest, against the same code in native CPython."""

import contextlib
import random

import pytest

# Performs each script's steps in a folder of its own, and notes what each gave and what the files then held.
PERFORM = """
import errno, io, os, sqlite3, zlib

def brief(value):
    value = value.encode() if isinstance(value, str) else value
    return [len(value), zlib.crc32(value)] if isinstance(value, bytes) and len(value) > 40 else value

def outcome(step, names):
    try:
        return brief(eval(step, names))
    except sqlite3.Error as error:
        return str(error)
    except (OSError, ValueError, KeyError) as error:
        return [type(error).__name__, errno.errorcode.get(getattr(error, 'errno', None))]

def whole(name):
    with open(name, 'rb') as file:
        return file.read()

def write(file, data):
    if isinstance(file, io.TextIOBase):  # older CPythons read text without flushing what was written
        return [file.write(data.decode()), file.flush()]
    return file.write(data)

def perform(script):
    held = {}
    def hold(key, handle):
        if key in held:
            held.pop(key).close()
        held[key] = handle
    names = {**globals(), 'held': held, 'hold': hold}
    outcomes = [outcome(step, names) for step in script]
    for key in list(held):
        outcome(f'held[{key}].close()', names)
    return outcomes

result = []
for number, script in enumerate(inputs):
    os.mkdir(str(number))
    os.chdir(str(number))
    result.append(perform(script))
    os.chdir('..')
"""
MODES = ["r", "r+", "w", "w+", "a", "a+", "x", "x+"]


def file_step(rng):
    pick = rng.choice
    key, name = rng.randrange(3), repr(pick("aaab"))
    file, fd = f"held[{key}]", f"held[{key}].fileno()"
    size = pick([0, 1, 2, 3, 5, 8, 13, 40, 100] * 4 + [65_536, 70_001, 140_000])
    text = pick(["x", "ab", "line\n", "0123456789"])
    data = f"({text.encode()!r} * {size})[:{size}]"
    extra = " | ".join(f"os.O_{flag}" for flag in rng.sample(["CREAT", "CREAT", "APPEND", "TRUNC", "EXCL"], 2))
    # The default size of a buffer depends on the version of CPython.
    opening = [
        f"hold({key}, open({name}, '{pick(MODES)}b', buffering={pick([0, 0, 16, 4096])}))",
        f"hold({key}, open({name}, '{pick(MODES)}', buffering=4096))",
        f"hold({key}, open(os.open({name}, os.O_{pick(['WRONLY', 'RDWR'])} | {extra}), 'r+b', buffering=0))",
        f"hold({key}, open(os.dup(held[{rng.randrange(3)}].fileno()), 'r+b', buffering=0))",
    ]
    using = [
        f"write({file}, {data})",
        f"{file}.read({size})",
        f"{file}.read()",
        f"{file}.readline(50)",
        f"{file}.seek({size})",
        f"{file}.seek({pick([0, 0, -1, -4, 3])}, {pick([0, 1, 2])})",
        f"{file}.tell()",
        f"{file}.flush()",
        f"{file}.truncate({pick([size, None])})",
    ]
    raw = [
        f"os.write({fd}, {data})",
        f"os.read({fd}, {size or 1})",
        f"os.pread({fd}, {size or 1}, {rng.randrange(9)})",
        f"os.lseek({fd}, {pick([0, 0, -2, 7])}, {pick([0, 1, 2])})",
        f"os.fstat({fd}).st_size",
    ]
    by_name = [f"whole({name})", f"os.truncate({name}, {size})", f"os.remove({name})", "os.replace('a', 'b')"]
    return pick(rng.choices([opening, using, raw, by_name, [f"held.pop({key}).close()"]], [4, 16, 5, 2, 0.5])[0])


def file_script(rng):
    start = [f"hold({key}, open('a', '{rng.choice('wa')}+b', buffering={rng.choice([0, 16])}))" for key in range(3)]
    ending = [*(f"held.pop({key}).close()" for key in range(3)), "whole('a')", "whole('b')"]
    return [*start, *(file_step(rng) for _ in range(50)), *ending]


def sqlite_script(rng):
    statements = ["begin", "begin immediate", "begin exclusive", "commit", "commit", "rollback"]
    statements += ["insert into t values (1)", "select count(*) from t"] * 3
    script = [f"hold({key}, sqlite3.connect('a.db', timeout=0, isolation_level=None))" for key in range(3)]
    script += [f"held[{key}].execute('pragma synchronous = off') and None" for key in range(3)]
    script.append("held[0].execute('create table t(x)') and None")
    return script + [
        f"[row[0] for row in held[{rng.randrange(3)}].execute({rng.choice(statements)!r})]" for _ in range(30)
    ]


@pytest.mark.parametrize(("make", "count"), [(file_script, 120), (sqlite_script, 30)])
@pytest.mark.slow
async def test_random_steps_give_what_they_give_natively(sandbox, tmp_path, make, count):
    scripts = [make(random.Random(seed)) for seed in range(count)]
    with contextlib.chdir(tmp_path):
        exec(PERFORM, native := {"inputs": scripts})
    response = await sandbox.run(PERFORM, inputs=scripts)
    assert response.error is None
    for script, ours, theirs in zip(scripts, response.result, native["result"], strict=True):
        for at, (got, expected) in enumerate(zip(ours, theirs, strict=True)):
            assert got == expected, "\n".join(script[: at + 1])


@pytest.mark.parametrize(
    ("code", "result"),
    [
        ("f = open('a', 'a+'); f.write('abc'); f.seek(0); f.read()", "abc"),
        ("w = open('a', 'wb', 0); r = open('a', 'rb', 0); r.read(); w.write(b'more'); r.read()", b"more"),
        ("f = open('a', 'w+b', 0); f.write(b'abcd'); f.seek(0); f.read(1); f.write(b'X'); f.read()", b"cd"),
        ("f = open('a', 'w+b', 0); n = f.write(bytes(10**6)); f.seek(0); [n, len(f.read(10**7))]", [10**6] * 2),
        ("f = open(os.devnull, 'w+'); print('gone', file=f, flush=True); f.seek(0); f.read()", ""),
        ("os.makedirs('a/b'); os.chdir('a/b'); os.chdir('..'); os.getcwd()", "/tmp/a"),
        ("os.chdir('..'); os.getcwd()", "/"),
        ("open('a', 'w').close(); os.stat('a').st_uid == os.getuid() == os.geteuid()", True),
    ],
)
async def test_a_file_does_what_posix_says(sandbox, code, result):
    response = await sandbox.run(f"import os\n{code}")
    assert (response.error, response.result) == (None, result)


async def test_an_sqlite_reader_sees_the_last_commit_during_a_transaction(sandbox):
    code = """
import sqlite3
writer, reader = sqlite3.connect('shop.db'), sqlite3.Connection('shop.db', timeout=0)
writer.executescript("create table stock(item); insert into stock values ('tea')")
writer.execute("update stock set item = 'rice'")
during = reader.execute('select item from stock').fetchall()
writer.commit()
during + reader.execute('select item from stock').fetchall()
"""
    assert (await sandbox.run(code)).result == [["tea"], ["rice"]]
