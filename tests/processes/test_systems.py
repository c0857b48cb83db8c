"""A whole session in a process of its own, under settings and refusals that other systems have."""

import json
import os
import resource

import pytest

from support import ROOT, spawn

pytestmark = pytest.mark.usefixtures("guest")

SESSION = """
import asyncio, json, sys
from hostbridge import Session
from support import ROOT, obedient, value
import psutil
sys.platform = sys.argv[2]
async def main():
    async with Session(model=obedient()) as session:
        print(json.dumps(await value(session, sys.argv[1])))
asyncio.run(main())
"""
REFUSE_A_DATA_LIMIT = """
import resource
def setrlimit(which, limits, real=resource.setrlimit):
    if which == resource.RLIMIT_DATA:
        raise ValueError("current limit exceeds maximum limit")
    real(which, limits)
resource.setrlimit = setrlimit
"""


async def value_of(code, platform="linux", **options):
    process = await spawn("-c", SESSION, code, platform, cwd=ROOT / "tests", **options)
    out, err = await process.communicate()
    assert process.returncode == 0, err.decode()
    return json.loads(out)


@pytest.mark.parametrize("name", ["é" * 30, "é", os.fsdecode(b"\xff")], ids=["long", "short", "undecodable"])
@pytest.mark.slow
async def test_kernels_start_whatever_the_temporary_folder_is_called(short_tmp, name):
    (short_tmp / name).mkdir()
    assert await value_of("await rlm.ask('finish(1)')", env={"TMPDIR": str(short_tmp / name)}) == 1


@pytest.mark.slow
async def test_with_256_descriptors_64_children_and_theirs_wait_their_turn():
    child = "finish(await rlm.ask('finish(context)', context=context) if context % 4 == 0 else context)"
    code = f"await rlm.map({f'import time; time.sleep(0.1); {child}'!r}, list(range(64)))"
    answers = await value_of(code, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)))
    assert answers == list(range(64))


@pytest.mark.slow
async def test_schemas_are_checked_where_a_limit_on_data_is_refused(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(REFUSE_A_DATA_LIMIT)
    code = "(await host.sandbox.run(code='1', output_schema={'type': 'integer'}))['status']"
    assert await value_of(code, env={"PYTHONPATH": str(tmp_path)}) == "ok"


@pytest.mark.slow
async def test_elsewhere_than_on_linux_each_child_of_a_template_is_a_new_program():
    code = """
import psutil
run = await host.sandbox.run(code='6 * 7', output_schema={'type': 'integer'})
[run['result'], *(psutil.Process(pid).cmdline()[4] for pid in (None, run['execution_ref']['worker_pid']))]
"""
    assert await value_of(code, platform="other") == [42, "child", "child"]
