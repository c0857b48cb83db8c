"""Credentials stay out of errors, records and the person's kernel."""

import ast
import importlib.util
import os
import re
import stat
from pathlib import Path

import pytest

from hostbridge import Session, handler
from hostbridge.testing import Code, ScriptedModel
from hostbridge.util.secrets import redact
from hostbridge_protocol.environment import without_keys
from support import cli, value


@pytest.mark.parametrize(
    ("name", "held", "text", "expected"),
    [
        ("GITHUB_TOKEN", "ghp_0a1b2c3d4e", "bad ghp_0a1b2c3d4e.", "bad [redacted]."),
        ("AWS_SECRET_ACCESS_KEY", "/Jalr/K7MDENG+bPx", "for /Jalr/K7MDENG+bPx", "for [redacted]"),
        ("AWS_SECRET_ACCESS_KEY", "wJalr/K7MDENG+bPx", "got wJalr%2FK7MDENG%2BbPx", "got [redacted]"),
        ("PGPASSWORD", "correcthorsebattery", "tried correcthorsebattery", "tried [redacted]"),
        ("STRIPE_KEY", "sk_live_4eC39H", "no sk_live_4eC39H", "no [redacted]"),
        ("SECRET_KEY_BASE", "9f86d081884c", "9f86d081884c", "[redacted]"),
        ("npm_token", "npm_12345678\n", "'npm_12345678'", "'[redacted]'"),
        ("SSH_PRIVATE_KEY", "BEGIN\nMIIEvQ\nEND", repr("BEGIN\nMIIEvQ\nEND"), "'[redacted]'"),
        ("SLACK_WEBHOOK_URL", "https://hooks.example/T0/x1", "404 https://hooks.example/T0/x1", "404 [redacted]"),
        (
            "DATABASE_URL",
            "postgres://app:p%40ss-w0rd@db/shop",
            "password p@ss-w0rd failed",
            "password [redacted] failed",
        ),
        ("WAREHOUSE", "host=db password=tr0ub4dor user=app", "as tr0ub4dor", "as [redacted]"),
        ("OPENAI_CUSTOM_HEADERS", "X-Team: red\nX-Key: Token gw-123456", "red sent gw-123456", "red sent [redacted]"),
    ],
)
def test_a_credential_of_the_environment_is_redacted(monkeypatch, name, held, text, expected):
    monkeypatch.setenv(name, held)
    assert redact(text) == expected


@pytest.mark.parametrize(
    "template",
    [
        "cannot reach postgres://app:{}@db:5432/shop",
        "'redis://:{}@cache' and ada@example.org",
        "https://{}@git.example/repo.git",
        "401 for url 'https://api.example/v1?city=Oslo&api_key={}&page=2'",
        "sent Authorization: Bearer {}",
    ],
)
def test_a_credential_from_elsewhere_is_known_by_its_place(template):
    assert redact(template.format("a1b2c3d4e5f6a7b8c9d0e1")) == template.format("[redacted]")


def test_a_secret_that_contains_another_goes_whole(monkeypatch):
    monkeypatch.setenv("A_TOKEN", "12345678")
    monkeypatch.setenv("B_TOKEN", "12345678-and-more")
    assert redact("12345678-and-more") == "[redacted]"


@pytest.mark.parametrize(
    ("name", "held"),
    [
        ("POSTGRES_PASSWORD", "postgres"),
        ("SORT_KEY", "created_at"),
        ("TOKEN_LIMIT", "100000000"),
        ("TOKENIZER", "bert-base-uncased-2"),
        ("KEYBOARD", "pc105-intl"),
        ("GIT_AUTHOR_EMAIL", "ada1815@example.org"),
        ("AUTH_URL", "https://login.example/v2"),
        ("TOKEN_FILE", "/run/secrets/token1"),
        ("GOOGLE_APPLICATION_CREDENTIALS", __file__),
        ("OLDPWD", "/home/ada/project1"),
        ("DATABASE_URL", "postgres://app@db/shop"),
        ("REGISTRY", "http://localhost:4873/@scope/package?page_key=2"),
        ("REMOTE", "ssh://git@git.example:22/repo"),
    ],
)
def test_ordinary_words_paths_and_urls_are_left_alone(monkeypatch, name, held):
    monkeypatch.setenv(name, held)
    assert redact(f"cannot use {held} here") == f"cannot use {held} here"


@pytest.fixture
async def leaked(guest, tmp_path_factory, monkeypatch):
    """The model of a recorded session in which a handler raised with three credentials."""
    monkeypatch.setenv("HOSTBRIDGE_HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.setenv("DATABASE_URL", "postgres://app:hidden-1@db/shop")
    monkeypatch.setenv("GITHUB_TOKEN", "ghp_hidden-2")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "aws/hidden-3")

    @handler("login")
    def login() -> None:
        raise ValueError([os.environ[name] for name in ("DATABASE_URL", "GITHUB_TOKEN", "AWS_SECRET_ACCESS_KEY")])

    model = ScriptedModel([Code("await host.login()"), Code("finish(1)")])
    async with Session([login], model=model, agents={"grants": ["login"]}) as session:
        await session.ask("Log in.")
    return model


@pytest.mark.slow
async def test_a_handlers_exception_reaches_the_model_the_store_and_exports_redacted(leaked, tmp_path):
    assert "['postgres://app:[redacted]@db/shop', '[redacted]', '[redacted]']" in leaked.prompts[-1].messages[-1].text
    await cli("sessions", "export", "last", "-o", tmp_path)
    await cli("sessions", "export", "last", "--html", "-o", tmp_path / "page.html")
    for folder in (tmp_path, Path(os.environ["HOSTBRIDGE_HOME"])):
        written = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
        assert b"app:[redacted]@db" in written
        assert b"hidden-" not in written


@pytest.mark.slow
async def test_exports_are_private_even_over_a_public_file(leaked, tmp_path):
    (page := tmp_path / "page.html").touch()
    page.chmod(0o644)
    await cli("sessions", "export", "last", "--html", "-o", page, umask=0o022)
    notebook = Path((await cli("sessions", "export", "last", "-o", tmp_path / "out", umask=0o022))[1].strip())
    modes = [stat.filemode(path.stat().st_mode) for path in (page, notebook, notebook.parent)]
    assert modes == ["-rw-------", "-rw-------", "drwx------"]


@pytest.mark.slow
async def test_running_a_private_notebook_in_place_keeps_it_private(tmp_path):
    (notebook := tmp_path / "a.ipynb").write_text('{"cells": [], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}')
    notebook.chmod(0o600)
    code, _, err = await cli("run", notebook, "-o", notebook, umask=0o022)
    assert code == 0, err
    assert stat.filemode(notebook.stat().st_mode) == "-rw-------"


@pytest.mark.slow
async def test_a_persons_kernel_loses_provider_keys_and_keeps_its_own(open_session, monkeypatch):
    own = ["AWS_SECRET_ACCESS_KEY", "DATABASE_URL", "GITHUB_TOKEN", "OPENAI_BASE_URL"]
    for name in (*own, "CLOUDFLARE_API_TOKEN", "OPENAI_CUSTOM_HEADERS"):
        monkeypatch.setenv(name, "marked")
    code = "import os; sorted(name for name in os.environ if os.environ[name] == 'marked')"
    assert await value(await open_session(), code) == own


# What the providers' sources name like a credential, and a person's kernel rightly keeps.
KEPT = {
    # A cloud's general credentials, with which cells read their data.
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    # Where a credential is, and not the credential.
    "ANTHROPIC_IDENTITY_TOKEN_FILE",
    "CLAUDE_CODE_API_KEY_FILE_DESCRIPTOR",
    "GOOGLE_APPLICATION_CREDENTIALS",
}
CREDENTIAL = re.compile(r"[A-Z0-9_]+_(KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS?|HEADERS|AUTH|PAT)(_[A-Z0-9_]+)?")


def credentials_named_in(package):
    for file in Path(importlib.util.find_spec(package).origin).parent.rglob("*.py"):
        source = file.read_text("utf-8")
        if re.search("environ\\b|getenv|ENV_|_env_var", source):
            tree = ast.parse(source)
            nodes = list(ast.walk(tree))
            identifiers = {node.id for node in nodes if isinstance(node, ast.Name)}  # which `__all__` quotes
            texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
            yield from filter(CREDENTIAL.fullmatch, texts - identifiers)


@pytest.mark.parametrize("package", ["pydantic_ai", "openai", "anthropic"])
@pytest.mark.slow
def test_every_credential_that_an_installed_provider_reads_is_kept_from_the_kernel(package):
    named = dict.fromkeys(credentials_named_in(package), "")
    assert named.keys() & {"OPENAI_API_KEY", "ANTHROPIC_API_KEY"}, "the search no longer finds anything"
    assert without_keys(named).keys() - KEPT == set(), "add each to hostbridge_protocol.environment, or to KEPT"
