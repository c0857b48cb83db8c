"""A folder as a context."""

import os

import pytest

from hostbridge_protocol import contexts
from hostbridge_protocol.data import folders


def lay_out(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def test_a_folder_is_a_dict_by_relative_path_and_what_is_left_out_is_reported(tmp_path, capsys):
    files = {"b.txt": b"\xef\xbb\xbfb\r\n", "a/é.bin": b"\0\xff", ".env": b"", ".git/x": b"", "old.txt": b"\xe9"}
    root = lay_out(tmp_path / "root", files | {".gitignore": b"build/\n", "build/out": b""})
    (root / "link").symlink_to("b.txt")
    (root / "up").symlink_to(tmp_path)
    os.mkfifo(root / "pipe")
    assert list(contexts.with_files_read(root).items()) == [("a/é.bin", b"\0\xff"), ("b.txt", "b\r\n")]
    assert capsys.readouterr().err == (
        f"Left out of {root}: 3 hidden (.env, .git/, .gitignore); 1 ignored (build/); 2 linked (link, up); "
        "1 special (pipe); 1 neither UTF-8 nor binary (old.txt).\n"
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ignore_files_work_as_gits_do_and_only_inside_the_folder(tmp_path, encoding):
    rules = {".gitignore": "*.log\r\n!keep.log\r\n/top\r\nbad\\\r\n", "sub/.ignore": "!b.log\nsecret*"}
    names = ["a.log", "keep.log", "top", "secret", "sub/top", "sub/a.log", "sub/b.log", "sub/deep/secret.txt"]
    root = lay_out(tmp_path / "root", dict.fromkeys(names, b"") | {k: v.encode(encoding) for k, v in rules.items()})
    (tmp_path / ".gitignore").write_text("*")
    assert list(contexts.with_files_read(root)) == ["keep.log", "secret", "sub/b.log", "sub/top"]


@pytest.mark.parametrize(("files", "why"), [({}, "it is empty"), ({".env": b""}, r"1 hidden \(.env\)")])
def test_a_folder_that_gives_nothing_is_refused(tmp_path, files, why):
    with pytest.raises(ValueError, match=why):
        contexts.with_files_read(lay_out(tmp_path, files))


def test_a_folder_past_the_limit_is_refused_before_it_is_read(tmp_path):
    os.truncate(lay_out(tmp_path, {"large": b""}) / "large", folders.MOST_BYTES + 1)
    with pytest.raises(ValueError, match="more than 100,000 files or 1 GB"):
        contexts.with_files_read(tmp_path)


def test_the_preview_shows_the_content_of_a_nested_path(tmp_path):
    facts, _ = contexts.encode({1: [lay_out(tmp_path, {"a": b"one"})]})
    assert (facts["preview"], facts["whole"]) == ("{1: [{'a': 'one'}]}", True)
