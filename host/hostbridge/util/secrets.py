"""Keeps the host's credentials out of error text, which drivers, providers and libraries echo them into."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from urllib.parse import quote, unquote

from hostbridge_protocol.environment import is_key

_MARK = "[redacted]"
_SHORTEST = 8  # a placeholder such as "none" would blot out ordinary words
_LONGEST_REMEMBERED = 1 << 18

# Names. GITHUB_TOKEN holds a secret; STRIPE_KEY may, but so may not SORT_KEY; TOKEN_FILE only says where one is.
_SECRET = r"(?:TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|(?:API|ACCESS|SECRET|PRIVATE)_?KEY|_PASS|_PWD)"
_HOLDS_ONE = re.compile(rf"{_SECRET}$|WEBHOOK(?:_URL)?$")
_MAY_HOLD_ONE = re.compile(rf"{_SECRET}_|(?:^|_)(?:KEYS?|AUTH|AUTHORIZATION|PAT|COOKIE|SALT|SECRETS)(?:_|$)")
_DESCRIBES_ONE = re.compile(r"_(?:FILE|PATH|DIR|SOCK|UR[LI]|ENDPOINT|HOST|DOMAIN|NAME|USER|USERNAME|EMAIL|BACKEND)$")

# Values that turn up in ordinary text too.
_WORD = re.compile(r"[A-Za-z][a-z]{,10}")
_SETTING = re.compile(r"[A-Za-z_. -]{,19}|[\d.]{,15}")

# Places that give a credential away, whoever it belongs to. Each pattern's second group is the credential.
_IN_PLACE = (
    re.compile(r"""(://[^\s/:@\[]{,256}:)(?!\d+[/?#])([^\s"<>]{1,2048})(?=@)"""),
    re.compile(r"(://)([\w-]{20,256})(?=@)"),
    re.compile(
        r"""([?&;](?:[\w-]{,32}(?:token|secret|password|signature|(?:api|access|account)[_-]?key)|pwd|sig)=)"""
        r"""([^\s&;#"'<>]+)""",
        re.IGNORECASE,
    ),
    re.compile(r"(\bBearer |\bAuthorization\W{1,4}Basic )((?=[\w.~+/-]{,64}\d)[\w.~+/-]{16,}=*)"),
    re.compile(r"""(\b(?:password|api[_-]?key)["']? ?[=:] ?["']?)((?=[^\s;&"']{,64}\d)[^\s;&"',]{8,})""", re.I),
    re.compile(r"(\b)((?:sk|rk|ghp|gho|github_pat|xox[abp])[-_](?=[\w-]{,64}\d)[\w-]{16,})"),
)
_IN_CONNECTION_STRING = re.compile(r"(\b(?:password|pwd)\s*=\s*)([^\s;&]+)", re.IGNORECASE)


_named_keys: set[str] = set()


def also_in(variables: Iterable[str]) -> None:
    """These hold keys, whatever they are called."""
    _named_keys.update(variables)


def known() -> list[str]:
    """The values that this process knows to be secret, the longest first."""
    named = (os.environ.get(name, "") for name in _named_keys)
    return _longest_first([*_in_environment(tuple(os.environ.items())), *named])


def secrets_in(environment: Mapping[str, str]) -> frozenset[str]:
    """Those of another process."""
    return _in_environment(tuple(environment.items()))


def redact_known(text: str) -> str:
    """Only those: for code, which a pattern could break."""
    return redact(text, known(), keys=False)


def redactor() -> Callable[[str], str]:
    """`redact`, for the many texts of one record: the environment is read once, and so is a text that comes again."""
    remembering = lru_cache(64)(once := partial(_without, secrets=known(), patterns=_IN_PLACE))
    return lambda text: remembering(text) if len(text) < _LONGEST_REMEMBERED else once(text)


def redact(text: str, also: Iterable[str] = (), keys: bool = True) -> str:
    """Without `keys`, only the values in `also` go: for results, where a URL's password may be the very answer."""
    return _without(text, _longest_first([*also, *(known() if keys else ())]), _IN_PLACE if keys else ())


def _longest_first(secrets: Iterable[str]) -> list[str]:
    """One may be a part of another."""
    return sorted({secret for secret in secrets if len(secret) >= _SHORTEST}, key=len, reverse=True)


def _without(text: str, secrets: Iterable[str], patterns: Iterable[re.Pattern[str]]) -> str:
    for secret in secrets:
        text = text.replace(secret, _MARK)
    for pattern in patterns:
        text = pattern.sub(rf"\1{_MARK}", text)
    return text


@lru_cache(maxsize=1)
def _in_environment(variables: tuple[tuple[str, str], ...]) -> frozenset[str]:
    found = (secret for name, value in variables for secret in in_variable(name.upper(), value.strip()))
    secrets = (secret for secret in found if len(secret) >= _SHORTEST and not _WORD.fullmatch(secret))
    return frozenset(spelling for secret in secrets for spelling in _spellings(secret))


def in_variable(name: str, value: str) -> Iterator[str]:
    """The credentials in a value that has this name, in capitals."""
    for pattern in (*_IN_PLACE, _IN_CONNECTION_STRING):
        for match in pattern.finditer(value):
            if not _is_path(match[2]):
                yield from (match[2], unquote(match[2]))
    if name.endswith("_HEADERS"):
        fields = re.findall(r"[\w-]+\s*[:=]\s*([^\n,]*[^\s,])", value)
        yield from (part for field in fields for part in (field, field.split()[-1]) if not _is_media_type(part))
    if _is_secret(name, value) and not _is_path(value):
        yield value


def _is_secret(name: str, value: str) -> bool:
    if is_key(name) or _HOLDS_ONE.search(name):
        return True
    return bool(_MAY_HOLD_ONE.search(name)) and not _DESCRIBES_ONE.search(name) and not _SETTING.fullmatch(value)


def _is_path(value: str) -> bool:
    """A key in base64 can begin with a slash too, but its folder does not exist."""
    folder = os.path.dirname(value)
    return value.startswith(("~/", "./")) or os.path.exists(value) or (len(folder) > 2 and os.path.isdir(folder))


def _is_media_type(value: str) -> bool:
    return value.startswith(("application/", "text/"))


def _spellings(secret: str) -> set[str]:
    """As it is, and as a repr, JSON and a URL have it."""
    return {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(secret, safe="", errors="surrogateescape")}
