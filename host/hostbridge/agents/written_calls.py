"""Tool calls that came as text, because the server did not know the model's way of writing them."""

import contextlib
import json
import re
from typing import Any

from .code import literal_argument

# Each family of models has its own markup. Any of these says that a call was meant.
_MARKUP = re.compile(
    r"""
    </?(?:\w+:)?(?:tool_calls?|tool_use|tool_code|function_calls?|invoke|execute(?:_ipython)?|finish)[\s>]
    | <function[=\s] | <parameter[=\s] | <arg_key> | <end_code> | \[TOOL_(?:CALLS|REQUEST)\]
    | <[|\uff5c](?:python_tag|tool[_\u2581]?call|DSML) | \bto=(?:functions\.\w|python\b)
    | ^[ \t]*(?:Action[ \t]Input:|<(?:python|code)>[ \t]*$|(?:FINAL(?:_VAR)?|final_answer)\()
    """,
    re.VERBOSE | re.MULTILINE,
)
_RAW_CODE = re.compile(
    r"""
    (?: <(?:\w+:)?parameter(?:=|\s+name=["']?)code["']?> | <arg_key>code</arg_key>\s*<arg_value>
      | ^<(?:python|code|tool_code|execute|execute_ipython)> | <\|python_tag\|>(?!\s*\{) )
    (?P<code>.*?)
    (?: </(?:\w+:)?(?:parameter|arg_value|python|code|tool_code|execute|execute_ipython|function)>
      | <\|eo[mt]_id\|> | (?P<open>\Z) )
    """,
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_CODE_FIELD = re.compile(r"""["']code["']\s*:\s*(?=")""")
_ENVELOPE = re.compile(
    r"""["'](?:name|tool|function|action)["']\s*:\s*["'](?:functions\.)?(?:python|finish)["']\s*,\s*"""
    r"""["'](?:arguments|parameters|args|input|action_input)["']\s*:"""
)
_AS_PYTHON = re.compile(r"[\[\s`]*(?:print\()?(?:default_api\.|functions\.)?python\(")
_INLINE_CODE = re.compile(r"`[^`\n]+`")
_decode = json.JSONDecoder(strict=False).raw_decode  # models leave line breaks in their strings


def is_call(prose: str, whole: str) -> bool:
    """`prose` is the reply `whole` without its fenced blocks. Markup that is quoted as code is only talked about."""
    return bool(_MARKUP.search(_INLINE_CODE.sub("", prose)) or _ENVELOPE.search(whole) or is_call_in_python(whole))


def is_call_in_python(code: str) -> bool:
    return bool(_AS_PYTHON.match(code))


def code_in(text: str) -> str | None:
    """The code of the first call, if it can be read. What follows a call is the model's guess at its output."""
    if raw := _RAW_CODE.search(text):
        whole = raw["open"] is None or "python_tag" in raw[0]
        return raw["code"].strip("\n") if whole else None
    if field := _CODE_FIELD.search(text):
        with contextlib.suppress(ValueError):
            return str(_decode(text, field.end())[0])
    if nested := re.search(r'"arguments"\s*:\s*(?=")', text):
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            code: Any = _decode(_decode(text, nested.end())[0])[0]["code"]
            return code if isinstance(code, str) else None
    return literal_argument(text.strip("` \n"), "python")
