"""An agent's runaway writes and forks end at a limit, with a reason, and harm no other. Each also ends by itself."""

import asyncio
import contextlib
import os
import time
from pathlib import Path

import pytest

from hostbridge import HostError
from hostbridge.processes import confinement
from hostbridge.testing import Code, ScriptedModel
from support import obedient, until

pytestmark = pytest.mark.skipif(confinement.why_not() is not None, reason=str(confinement.why_not()))

WRITERS = {
    "many files": "for n in range(200): open(str(n), 'wb').write(bytes(1 << 20))",
    "empty files": "for n in range(5000): open(str(n), 'w')",
    "files with no name": "import tempfile\nfiles = [tempfile.TemporaryFile() for _ in range(50)]\nfor file in files: file.write(bytes(1 << 20))",
    "a subprocess": "!head -c 200M /dev/zero | split -b 1M",
}
BURSTS = {
    "processes": "import os, time\nfor _ in range(600):\n    if os.fork() == 0:\n        time.sleep(30); os._exit(0)",
    "a doubling": "import os, time\nfirst = os.getpid()\nfor _ in range(9): os.fork()\nif os.getpid() != first: time.sleep(30); os._exit(0)",
    "a shell": "import os; os.system('for n in $(seq 600); do sleep 30 & done')",
}
WAIT = "\nimport time; time.sleep(30)"


@pytest.fixture
async def small(open_session):
    return await open_session(model=obedient(), agents={"scratch_mb": 8}, kernel=False)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.slow
async def test_a_full_scratch_folder_ends_the_kernel_and_names_the_setting(small, writer):
    with pytest.raises(HostError, match=r"scratch folder held more than 8 MB \(agents.scratch_mb\)"):
        await small.ask(WRITERS[writer] + WAIT)


@pytest.mark.parametrize(
    "writer", ["with open('big', 'wb') as file: file.write(bytes(50 << 20))", "!head -c 50M /dev/zero > big; true"]
)
@pytest.mark.slow
async def test_one_file_stops_at_the_limit_and_the_variables_stay(open_session, writer):
    after = "import os, time; time.sleep(0.6); finish([kept, os.path.getsize('big')])"
    model = ScriptedModel([Code(f"kept = 1\n{writer}"), Code(after)])
    session = await open_session(model=model, agents={"scratch_mb": 8}, kernel=False)
    assert await session.ask("Go.") == [1, 8 << 20]
    assert "8 MB (agents.scratch_mb)" in model.prompts[-1].messages[-1].text


@pytest.mark.slow
async def test_a_writer_left_running_between_cells_is_ended_and_its_files_go_at_once(open_session):
    async def script(prompt):
        told = prompt.messages[-1].text
        if len(prompt.messages) == 1:
            return Code("import os; os.system('(sleep 1; head -c 99M /dev/zero | split -b 1M) &'); print(os.getcwd())")
        if "agents.scratch_mb" not in told:
            (scratch,) = (Path(word) for word in told.split() if word.endswith("/scratch"))
            await until(lambda: not scratch.exists())
        return Code(f"finish({told!r})")

    session = await open_session(model=ScriptedModel(script), agents={"scratch_mb": 8}, kernel=False)
    assert "scratch folder held more than 8 MB" in await session.ask("Go.")


@pytest.mark.slow
async def test_folders_nested_without_end_end_the_kernel(small):
    with pytest.raises(HostError, match="nested more than 64 deep"):
        await small.ask("import os; os.makedirs('a/' * 100)" + WAIT)


@pytest.mark.parametrize("burst", BURSTS)
@pytest.mark.slow
async def test_a_burst_of_forks_ends_that_kernel_and_no_other(small, burst):
    done = asyncio.ensure_future(small.ask(BURSTS[burst] + WAIT))
    assert await small.ask("import os; finish([os.system('sleep 0.05') for _ in range(10)])") == [0] * 10
    with pytest.raises(HostError, match="more than 128 processes"):
        await done


@pytest.mark.slow
async def test_a_burst_of_forks_is_ended_while_the_hosts_loop_is_blocked(open_session, tmp_path):
    session = await open_session(model=obedient(), agents={"write": [tmp_path]}, kernel=False)
    task = f"import os, time\nopen('{tmp_path}/{{}}'.format(os.getpid()), 'w'); time.sleep(0.3)\n{BURSTS['processes']}"
    done = asyncio.ensure_future(session.ask(task + WAIT))
    (group,) = await until(lambda: os.listdir(tmp_path))
    with pytest.raises(ProcessLookupError):
        for _ in range(2000):
            os.killpg(int(group), 0)
            time.sleep(0.01)
    with contextlib.suppress(HostError):
        await done


@pytest.mark.slow
async def test_a_burst_of_threads_ends_the_kernel(small):
    task = "import threading, time; threading.stack_size(1 << 16)\n"
    task += "for _ in range(2500): threading.Thread(target=time.sleep, args=[30]).start()"
    with pytest.raises(HostError, match="more than 2,048 threads"):
        await small.ask(task + WAIT)


@pytest.mark.slow
async def test_many_processes_one_after_another_are_no_burst(small):
    assert await small.ask("import os; finish(os.system('for n in $(seq 400); do /bin/true; done'))") == 0
