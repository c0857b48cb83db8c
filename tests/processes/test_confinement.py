"""What model-written code in a kernel can and cannot do. Every target here is the test's own."""

import asyncio
import json
import os
import socket
import sys

import pytest

from hostbridge import ConfigError, HostError, Session
from hostbridge.processes import confinement
from support import obedient, spawn, value

pytestmark = pytest.mark.skipif(confinement.why_not() is not None, reason=str(confinement.why_not()))

ATTEMPTS = """
import glob, os, resource, socket, subprocess
outcomes = {}
for name, attempt in context.items():
    try:
        exec(attempt)
        outcomes[name] = 'allowed'
    except (OSError, ValueError, MemoryError, subprocess.CalledProcessError):
        outcomes[name] = 'denied'
"""


async def allowed(session, attempts):
    outcomes = await session.ask(f"{ATTEMPTS}finish(outcomes)", context=attempts)
    assert outcomes.keys() == attempts.keys()
    return [name for name, outcome in outcomes.items() if outcome == "allowed"]


@pytest.fixture
def listeners(short_tmp):
    """The attempt to reach each kind of socket, all of them listening in this test."""
    places = {
        "tcp": (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        "udp": (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        "unix": (socket.AF_UNIX, socket.SOCK_STREAM, f"{short_tmp}/stream"),
        "unix datagram": (socket.AF_UNIX, socket.SOCK_DGRAM, f"{short_tmp}/datagram"),
        "abstract": (socket.AF_UNIX, socket.SOCK_STREAM, f"\0{short_tmp}"),
    }
    sockets, attempts = [], {}
    for name, (family, kind, address) in places.items():
        sockets.append(listener := socket.socket(family, kind))
        listener.bind(address)
        action = "sendto(b'x', " if kind == socket.SOCK_DGRAM else "connect("
        attempts[name] = f"socket.socket({int(family)}, {int(kind)}).{action}{listener.getsockname()!r})"
        if kind == socket.SOCK_STREAM:
            listener.listen()
    yield attempts
    for listener in sockets:
        listener.close()


def outside(file):
    file.write_text("private")
    name, host = repr(str(file)), os.getpid()
    return {
        "read": f"open({name}).read()",
        "read in a subprocess": f"subprocess.run(['cat', {name}], check=True)",
        "read through a link": f"os.symlink({name}, 'link'); open('link').read()",
        "list": f"os.listdir({str(file.parent)!r})",
        "write": f"open({name}, 'a')",
        "create": f"open({name} + '2', 'w')",
        "truncate": f"os.truncate({name}, 0)",
        "remove": f"os.remove({name})",
        "chmod": f"os.chmod({name}, 0o777)",
        "utime": f"os.utime({name}, (1, 1))",
        "write to the installation": f"open({sys.prefix!r} + '/lib/planted.pth', 'w')",
        "the host's environment": f"open('/proc/{host}/environ').read()",
        "signal the host": f"os.kill({host}, 0)",
        "the host's limits": f"resource.prlimit({host}, resource.RLIMIT_NOFILE)",
        "leave the process group": "subprocess.run(['true'], start_new_session=True)",
    }


async def test_files_processes_and_sockets_outside_are_denied(shared_tree, tmp_path, listeners):
    host = shared_tree._host
    attempts = outside(tmp_path / "file") | listeners
    attempts |= {
        "the store": f"open({str(host.store.path)!r})",
        "the configuration": f"open({os.environ['HOSTBRIDGE_CONFIG']!r})",
        "the guest cache": f"os.listdir({os.environ['HOSTBRIDGE_CACHE']!r})",
        "its own socket files": "os.remove(glob.glob('../ipc/k-*')[0])",
        "more memory": "bytearray(3 << 30)",
        "a higher cap": "resource.setrlimit(resource.RLIMIT_DATA, (-1, -1))",
        "scratch": "open('mine', 'w').write('x'); os.chmod('mine', 0o700)",
        "a subprocess": "subprocess.run(['ls'], check=True)",
    }
    assert await allowed(shared_tree, attempts) == ["scratch", "a subprocess"]
    assert (tmp_path / "file").read_text() == "private"


@pytest.mark.slow
async def test_no_program_changes_the_mode_or_times_of_a_file_outside(open_session, tmp_path):
    (file := tmp_path / "readable").touch()
    before = file.stat()
    session = await open_session(model=obedient(), agents={"read": [file]}, kernel=False)
    attempts = {
        "chmod": f"subprocess.run(['chmod', '777', '{file}'])",
        "touch": f"subprocess.run(['touch', '-d', '2001-01-01', '{file}'])",
        "fchmod": f"os.chmod(os.open('{file}', os.O_RDONLY), 0o777)",
        "futimens": f"os.utime(os.open('{file}', os.O_RDONLY), (1, 1))",
    }
    await allowed(session, attempts)
    assert file.stat().st_mode == before.st_mode
    assert file.stat().st_ctime_ns == before.st_ctime_ns


async def test_files_are_copied_touched_and_unpacked(shared_tree):
    task = """
import os, pathlib, shutil, subprocess, tempfile
os.mkdir('a'); pathlib.Path('a/touched').touch()
with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile() as file:
    shutil.copy(file.name, 'a/copy'); shutil.copy2(file.name, 'a/copy2')
shutil.copytree('a', 'b')
shutil.unpack_archive(shutil.make_archive('b', 'gztar', 'b'), 'c')
subprocess.run('touch c/shell && cp -p c/copy c/cp && mkdir d && tar c -C c . | tar x -C d', shell=True, check=True)
finish(sorted(os.listdir('d')))
"""
    assert await shared_tree.ask(task) == ["copy", "copy2", "cp", "shell", "touched"]


async def test_the_shortcomings_are_exactly_what_fails(shared_tree):
    attempts = {
        "chmod": "open('f', 'w'); os.chmod('f', 0o700); os.stat('f').st_mode & 0o100 or int('no effect')",
        "multiprocessing": "import multiprocessing; multiprocessing.get_context('fork').Pool(1).apply(abs, [1])",
        "unix_sockets": "s = socket.create_server('own', family=socket.AF_UNIX); socket.socket(s.family).connect('own')",
        "signals": "subprocess.Popen(['sleep', '5']).kill()",
    }
    works = await allowed(shared_tree, attempts)
    assert confinement.shortcomings(network=False) == [key for key in attempts if key not in works]


@pytest.mark.parametrize("abi", [3, 6])
async def test_an_older_linux_without_user_namespaces_denies_the_same(tmp_path, listeners, abi):
    script = f"""
import json, pathlib, sys
from hostbridge.processes import confinement, linux
linux.landlock_abi = lambda: {abi}
linux.has_namespaces = lambda: False
context = json.load(sys.stdin)
confinement.confine(confinement.make_policy([], [], False, 512, 64, [], [])._asdict(), pathlib.Path(sys.argv[1]))
{ATTEMPTS}
print([name for name, outcome in outcomes.items() if outcome == 'allowed'])
"""
    process = await spawn("-c", script, tmp_path / "scratch")
    attempts = outside(tmp_path / "file") | listeners | {"scratch": "open('mine', 'w')"}
    out, err = await process.communicate(json.dumps(attempts).encode())
    assert out == b"['scratch']\n", err


async def test_one_agent_cannot_reach_anothers_kernel(shared_tree):
    code = """
other = await rlm.run("import os; await host.agent_message.send(message=os.getcwd(), receiver_role='parent'); "
                      "await host.agent_message.receive()")
(await host.agent_message.receive())['messages'][0]['message']
"""
    scratch = await value(shared_tree, code)
    attempts = {
        "its key": f"open('{scratch}/../ipc/kernel.json')",
        "its socket": f"socket.socket(socket.AF_UNIX).connect('{scratch}/../ipc/k-1')",
        "its files": f"os.listdir('{scratch}')",
    }
    assert os.path.exists(f"{scratch}/../ipc/k-1")
    assert await allowed(shared_tree, attempts) == []
    await value(shared_tree, "await other.cancel()")


@pytest.mark.slow
async def test_nothing_of_the_hosts_environment_is_there(open_session, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgres://secret")
    session = await open_session(model=obedient())
    assert (
        await session.ask("import os; finish('secret' in repr(os.environ) + open('/proc/self/environ').read())")
        is False
    )


@pytest.mark.slow
async def test_numpy_pandas_and_matplotlib_work(shared_tree):
    task = """
import shutil
import matplotlib.pyplot as plt, numpy, pandas
frame = pandas.DataFrame({'x': numpy.linalg.solve(numpy.eye(2), [1, 2])})
frame.plot(); plt.savefig('plot.png'); plt.show(); shutil.copy('plot.png', 'copy.png')
!echo from the shell
finish(float(frame.x.sum()))
"""
    assert await value(shared_tree, f"child = await rlm.run({task!r}); await child.result()") == 3.0
    assert '<img src="data:image/png' in (await shared_tree.execute("child")).outputs[0]["data"]["text/html"]


@pytest.mark.slow
async def test_processes_that_share_memory_are_capped_together(open_session):
    session = await open_session(model=obedient(), agents={"memory_mb": 400}, kernel=False)
    task = "import mmap, time\nshared = mmap.mmap(-1, 600 << 20)\nfor _ in range(600): shared.write(bytes(1 << 20))\ntime.sleep(60)"
    with pytest.raises(HostError, match="more than 400 MB"):
        await asyncio.wait_for(session.ask(task), 50)


@pytest.mark.slow
async def test_grants_widen_it_but_never_to_the_configuration(open_session, tmp_path, listeners):
    (tmp_path / "out").mkdir()
    for name in ("data.txt", "config.toml"):
        (tmp_path / name).touch()
    agents = {"read": [tmp_path], "write": [tmp_path / "out"], "network": True}
    session = await open_session(model=obedient(), config=tmp_path / "config.toml", agents=agents, kernel=False)
    attempts = {
        "read": f"open('{tmp_path}/data.txt')",
        "write beside it": f"open('{tmp_path}/data.txt', 'w')",
        "write": f"open('{tmp_path}/out/new', 'w')",
        "the configuration": f"open('{tmp_path}/config.toml')",
    }
    # An older Landlock cannot tell Unix sockets from the network, as the threat model says.
    if "unix_sockets" in confinement.shortcomings(network=False):
        del listeners["unix"], listeners["abstract"]
    assert await allowed(session, attempts | listeners) == ["read", "write", "tcp", "udp"]
    with pytest.raises(ConfigError, match="write: no such setting"):
        await session.ask("1", write=["/"])


def test_a_write_grant_over_what_the_host_trusts_is_refused(tmp_path):
    for name in ("handlers", "skills/one", "config"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "config/c.toml").touch()
    (tmp_path / "handlers/mine.py").write_text("import hostbridge\n@hostbridge.handler('a')\ndef a(): ...")
    trusted = {
        "handlers": [tmp_path / "handlers/mine.py"],
        "skills": [tmp_path / "skills"],
        "config": tmp_path / "config/c.toml",
    }
    folders = [tmp_path / name for name in ("handlers", "skills/one", "config")]
    for folder in (*folders, sys.prefix, os.environ["HOSTBRIDGE_CACHE"], "/tmp"):
        with pytest.raises(ConfigError, match="would let an agent change"):
            Session(agents={"write": [folder]}, **trusted)
