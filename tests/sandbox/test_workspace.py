"""A Run's workspace, from its private copy to its published capsule."""

import asyncio
import io
import json
import os
import tarfile
from pathlib import Path

import pytest

from hostbridge import Capsule, Sandbox
from hostbridge.processes import confinement
from hostbridge.sandbox.workspace.capsule import CapsuleError

EDIT = """
import os
os.remove('old.txt')
open('data/a.txt', 'a').write(' more')
os.makedirs('new/empty')
left_open = open('new/é.txt', 'w')
left_open.write('new')
result = sorted(os.listdir('/workspace'))
"""


@pytest.fixture
def source(guest, tmp_path):
    (tmp_path / "source" / "data").mkdir(parents=True)
    for name in ("old.txt", "same.txt", "data/a.txt"):
        (tmp_path / "source" / name).write_text(name)
    return tmp_path / "source"


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in folder.rglob("*")}


async def run(code, source=None, timeout_s=20, **workspace):
    async with Sandbox(workspace={"source": source, **workspace}, timeout_s=timeout_s) as sandbox:
        return await sandbox.run(code)


async def test_changes_are_published_and_the_source_is_untouched(source, tmp_path):
    before = contents(source)
    response = await run(EDIT, source)
    report = response.workspace
    assert response.result == ["data", "new", "same.txt"]
    assert (report.added, report.modified, report.deleted) == (["new/é.txt"], ["data/a.txt"], ["old.txt"])
    assert contents(source) == before
    capsule = Capsule(report.capsule)
    assert capsule.read("new/é.txt") == b"new"
    capsule.extract(tmp_path / "out")
    folders = dict.fromkeys(("data", "new", "new/empty"), False)
    assert (
        contents(tmp_path / "out")
        == {"same.txt": "same.txt", "data/a.txt": "data/a.txt more", "new/é.txt": "new"} | folders
    )
    assert [path.name for path in capsule.extract(tmp_path / "changed", changed_only=True)] == ["a.txt", "é.txt"]
    with pytest.raises(FileExistsError):
        capsule.extract(source)
    assert contents(source) == before
    with tarfile.open(report.capsule) as archive:
        assert archive.getnames()[0] == "manifest.json"


@pytest.mark.parametrize("requirements", [[], ["native_extension"]])
@pytest.mark.slow
async def test_a_last_expression_that_cannot_be_sent_is_printed_and_the_files_are_kept(guest, requirements):
    if requirements and confinement.why_not():
        pytest.skip(confinement.why_not())
    async with Sandbox(workspace={}, native=True, max_result_mb=1) as sandbox:

        def write_then(ending, **options):
            return sandbox.run(f"open('out.txt', 'w').write('kept'); {ending}", requirements=requirements, **options)

        for ending, shown, why in [
            ("range(3)", "range(0, 3)", "of type range"),
            ("'x' * 2**20", "'xx", "max_result_mb"),
        ]:
            response = await write_then(ending)
            assert (response.status, response.result) == ("ok", None)
            assert response.stdout.startswith(shown)
            assert why in response.stderr
            assert Capsule(response.workspace.capsule).read("out.txt") == b"kept"
        for asked_for in (await write_then("result = range(3)"), await write_then("range(3)", output_schema={})):
            assert (asked_for.error.code, asked_for.workspace.capsule) == ("invalid_result", None)


async def test_the_same_work_gives_the_same_bytes_under_a_new_name(source):
    first = (await run(EDIT, source)).workspace
    os.utime(source / "same.txt", (5, 5))
    second = (await run(EDIT, source)).workspace
    assert first.capsule != second.capsule
    assert Path(first.capsule).read_bytes() == Path(second.capsule).read_bytes()


async def test_a_capsule_is_the_source_of_the_next_run(source):
    response = await run("open('new/é.txt').read()", (await run(EDIT, source)).workspace.capsule)
    assert (response.result, response.workspace.added) == ("new", [])


async def test_concurrent_runs_each_hold_their_own_copy(source):
    code = "import os, time\nopen(inputs, 'w').close(); time.sleep(0.2); sorted(os.listdir())"
    async with Sandbox(workspace={"source": source}) as sandbox:
        responses = await asyncio.gather(*(sandbox.run(code, inputs=name) for name in "xyz"))
    assert [response.result[3:] for response in responses] == [["x"], ["y"], ["z"]]


@pytest.mark.parametrize(
    ("disposition", "published"),
    [("export_on_success", ["ok"]), ("export_on_response", ["ok", "error"]), ("discard", [])],
)
@pytest.mark.slow
async def test_the_disposition_decides_what_is_published(source, tmp_path, disposition, published):
    workspace = {"source": source, "disposition": disposition, "publish_to": tmp_path / "published"}
    async with Sandbox(workspace=workspace, timeout_s=1) as sandbox:
        responses = await asyncio.gather(*map(sandbox.run, ["1", "1 / 0", "import time; time.sleep(9)"]))
    assert [response.status for response in responses if response.workspace.published] == published
    assert len(list(tmp_path.glob("published/*"))) == len(published)


async def test_links_are_never_followed(source, tmp_path):
    (tmp_path / "secret").write_text("top secret")
    (source / "given").symlink_to(tmp_path / "secret")
    code = f"""
import os
way_out = '../' * 20 + {str(tmp_path)[1:]!r}
os.symlink(way_out + '/secret', 'file')
os.symlink(way_out, 'folder')
os.symlink(way_out, '/tmp/folder')
[os.path.exists(name) for name in ('given', 'file', 'folder/secret')]
"""
    response = await run(code, source)
    assert (response.result, response.workspace.skipped) == ([False] * 3, ["given", "file", "folder"])
    assert b"top secret" not in Path(response.workspace.capsule).read_bytes()
    assert (tmp_path / "secret").read_text() == "top secret"


@pytest.mark.parametrize("folder", ["/workspace", "/tmp"])
@pytest.mark.parametrize(
    "code",
    [
        "for n in itertools.count(): open(str(n), 'wb').write(bytes(500_000))",
        "for n in range(3): open(str(n), 'wb').truncate(900_000)",
        "for n in range(101): open(str(n), 'w').close()",
        "for n in range(101): os.mkdir(str(n))",
        "os.makedirs('a/' * 70)",
        "held = [tempfile.TemporaryFile(dir='.') for _ in range(9)]\nfor f in held: f.truncate(900_000)\nwhile True: pass",
    ],
)
@pytest.mark.slow
async def test_bytes_and_entries_are_bounded_from_outside(guest, folder, code):
    preamble = f"import itertools, os, tempfile\nos.chdir({folder!r})\n"
    response = await run(preamble + code, max_mb=2, max_files=100, disposition="export_on_response")
    assert (response.status, response.error.code, response.workspace.published) == ("error", "disk_limit", False)
    assert response.cleanup == "done"


async def test_one_huge_sparse_file_is_refused_as_it_is_made(sandbox):
    assert (await sandbox.run("open('/tmp/big', 'wb').truncate(8 << 30)")).error.type == "OSError"


@pytest.mark.slow
async def test_a_source_that_cannot_be_used_starts_nothing(source, tmp_path):
    (tmp_path / "junk.tar").write_text("not a capsule")
    for options in (
        {"source": source, "max_files": 2},
        {"source": source, "publish_to": source / "out"},
        {"source": tmp_path / "missing"},
        {"source": tmp_path / "junk.tar"},
    ):
        response = await run("1", **options)
        assert (response.status, response.error.code, response.started) == ("failed", "workspace_failed", False)


async def test_a_failed_publish_is_failed_and_keeps_the_result(source, tmp_path):
    (tmp_path / "taken").touch()
    response = await run("42", source, publish_to=tmp_path / "taken")
    assert (response.status, response.error.code, response.result) == ("failed", "publish_failed", 42)
    assert (response.cleanup, response.workspace.published) == ("done", False)


async def test_a_capsule_that_fails_its_verification_is_not_published(source, tmp_path, monkeypatch):
    from hostbridge.sandbox.workspace import capsule

    write = capsule.write
    monkeypatch.setattr(
        capsule, "write", lambda file, manifest, _: write(file, manifest, lambda _: io.BytesIO(bytes(99)))
    )
    response = await run("42", source, publish_to=tmp_path / "published")
    assert (response.error.code, list((tmp_path / "published").iterdir())) == ("publish_failed", [])


@pytest.mark.parametrize(
    ("name", "kind", "version", "message"),
    [
        ("../escape", tarfile.REGTYPE, 1, "leads out"),
        ("/absolute", tarfile.REGTYPE, 1, "leads out"),
        ("link", tarfile.SYMTYPE, 1, "does not match"),
        ("damaged", tarfile.REGTYPE, 1, "damaged"),
        ("later", tarfile.REGTYPE, 2, "upgrade"),
    ],
)
def test_a_hostile_or_newer_capsule_is_refused(tmp_path, name, kind, version, message):
    changes = {"added": [], "modified": [], "deleted": []}
    files = {name: {"size": 0, "sha256": "0", "executable": False}}
    manifest = {"format": "hostbridge-capsule", "version": version, "folders": [], "files": files, "changes": changes}
    text = json.dumps(manifest).encode()
    first, second = tarfile.TarInfo("manifest.json"), tarfile.TarInfo(f"files/{name}")
    first.size, second.type = len(text), kind
    with tarfile.open(tmp_path / "c.tar", "w") as archive:
        archive.addfile(first, io.BytesIO(text))
        archive.addfile(second)
    with pytest.raises(CapsuleError, match=message):
        Capsule(tmp_path / "c.tar").extract(tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["c.tar"]
