"""The guest's arguments, clocks, key derivation and library source."""

import hashlib

import pytest

CPU_CLOCKS = [
    "time.process_time()",
    "time.thread_time()",
    "time.thread_time_ns() / 1e9",
    "time.clock_gettime(time.CLOCK_PROCESS_CPUTIME_ID)",
    "time.clock_gettime_ns(time.CLOCK_THREAD_CPUTIME_ID) / 1e9",
    "os.times().user",
]


async def result_of(runner, code, **options):
    response = await runner.run(code, **options)
    assert response.error is None
    return response.result


async def test_a_script_has_a_name_and_no_arguments(sandbox):
    code = "import argparse, sys; parser = argparse.ArgumentParser(); parser.parse_args(); [sys.argv, parser.prog]"
    assert await result_of(sandbox, code) == [["<sandbox>"], "<sandbox>"]


@pytest.mark.parametrize(("claim", "status"), [("True", "ok"), ("False", "error")])
async def test_unittest_main_runs_the_programs_tests(sandbox, claim, status):
    code = f"import unittest\nclass Case(unittest.TestCase):\n def test_it(self): assert {claim}\nunittest.main()"
    response = await sandbox.run(code)
    assert response.status == status
    assert "Ran 1 test" in response.stderr


@pytest.mark.parametrize("clock", CPU_CLOCKS)
@pytest.mark.slow
async def test_a_cpu_clock_counts_this_runs_work_and_not_its_sleep(sandbox, clock):
    await result_of(sandbox, "import time\nwhile time.process_time() < 0.1: pass")
    code = f"import os, time\ntime.sleep(0.1); slept = {clock}; sum(range(10**5)); [slept, {clock}]"
    slept, worked = await result_of(sandbox, code)
    assert 0 <= slept < 0.1
    assert worked > slept


async def test_every_clock_describes_itself(sandbox):
    names = ["time", "monotonic", "perf_counter", "process_time", "thread_time"]
    code = "import time; [time.get_clock_info(name).monotonic for name in inputs]"
    assert await result_of(sandbox, code, inputs=names) == [False, True, True, True, True]


async def test_the_monotonic_clock_does_not_go_back_after_a_setup(sandbox):
    image = await sandbox.prepare("from time import monotonic, sleep; sleep(0.3); then = monotonic()")
    assert 0 < await result_of(image, "monotonic() - then") < 10
    image.release()


async def test_log_records_count_from_the_guests_start(sandbox):
    code = "import logging, time; [logging.makeLogRecord({}).relativeCreated / 1000, time.monotonic()]"
    logged, age = await result_of(sandbox, code)
    assert 0 <= logged < age + 1


@pytest.mark.parametrize(
    "arguments",
    [
        ["sha256", b"password", b"salt", 1000],
        ["sha1", b"", b"", 1, 61],
        ["SHA512", b"long" * 50, b"\0salt", 3, 7],
        ["sha3_256", b"k" * 136, b"salt", 2, 64],
    ],
)
async def test_pbkdf2_gives_openssls_key(sandbox, arguments):
    key = await result_of(sandbox, "from hashlib import *; pbkdf2_hmac(*inputs)", inputs=arguments)
    assert key == hashlib.pbkdf2_hmac(*arguments)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        ("pbkdf2_hmac('sha1', b'', b'', 0)", "ValueError", "iteration"),
        ("pbkdf2_hmac('sha1', b'', b'', 1, 0)", "ValueError", "key length"),
        ("pbkdf2_hmac('sha1', 'text', b'', 1)", "TypeError", "bytes-like"),
        ("scrypt", "AttributeError", "it needs OpenSSL"),
    ],
)
async def test_a_key_that_cannot_be_derived_says_why(sandbox, call, kind, message):
    error = (await sandbox.run(f"import hashlib; hashlib.{call}")).error
    assert error.type == kind
    assert message in error.message


async def test_every_python_module_in_the_snapshot_has_its_source(sandbox):
    code = """
import inspect, sys
modules = [module for module in sys.modules.values() if (vars(module).get('__file__') or '').startswith('/python')]
result = {'tried': len(modules), 'failed': []}
for module in modules:
    try:
        inspect.getsource(module)
    except OSError:
        if module.__loader__.get_data(module.__file__):  # natively too, an empty file has no source
            result['failed'].append(module.__name__)
"""
    result = await result_of(sandbox, code)
    assert result["failed"] == []
    assert result["tried"] > 200


@pytest.mark.parametrize("name", ["heapq.merge", "os.makedirs", "os.path.join", "json.decoder.JSONDecoder"])
async def test_the_source_of_a_library_function_is_its_own(sandbox, name):
    source = await result_of(sandbox, f"import heapq, inspect, json, os; inspect.getsource({name})")
    assert source.split()[1].startswith(name.rpartition(".")[2] + "(")


async def test_a_tar_archive_can_be_unpacked(sandbox):
    code = "import os, shutil\nos.mkdir('in'); open('in/a', 'w').write('x')\n"
    code += "shutil.unpack_archive(shutil.make_archive('z', 'gztar', 'in'), 'out'); open('out/a').read()"
    assert await result_of(sandbox, code) == "x"


async def test_a_run_starts_in_tmp_wherever_the_run_or_the_setup_before_it_went(sandbox):
    away = "import os; os.mkdir('a'); os.chdir('a')"
    here = "import os; open('file', 'w').close(); [os.getcwd(), os.listdir('/tmp')]"
    image = await sandbox.prepare(away)
    for run in (sandbox.run, image.run):
        assert [(await run(code)).result for code in (away, here) * 3] == [None, ["/tmp", ["file"]]] * 3
    image.release()
