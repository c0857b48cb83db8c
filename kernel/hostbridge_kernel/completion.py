"""Tab on `host.*`. IPython will not evaluate a dynamic attribute by itself, so it would stop at `host.`."""

import functools
import re
from typing import Any

from IPython.core.completer import CompletionContext, SimpleCompletion, SimpleMatcherResult, context_matcher

from hostbridge_protocol.client.stubs import Stub

_ATTRIBUTE = re.compile(r"(?<![\w.])host((?:\.[^\W_]\w*)*)\.(\w*)$")
_ARGUMENT = re.compile(r"(?<![\w.])host((?:\.[^\W_]\w*)+)\((?:[^()]*,)?\s*(\w*)$")


def stub_matcher(shell: Any, host: Stub) -> Any:
    def resolve(path: str) -> Stub:
        return functools.reduce(getattr, path.split(".")[1:], host)

    @context_matcher(identifier="hostbridge")
    def match(context: CompletionContext) -> SimpleMatcherResult:
        text, found = context.text_until_cursor, []
        if shell.user_ns.get("host", host) is not host:
            return {"completions": []}
        if typed := _ATTRIBUTE.search(text):
            names = (name for name in dir(resolve(typed[1])) if name.startswith(typed[2]))
            found = [SimpleCompletion(f".{name}", type="function") for name in names]
            return {"completions": found, "matched_fragment": f".{typed[2]}", "suppress": bool(found)}
        if typed := _ARGUMENT.search(text):
            names = (name for name in resolve(typed[1]).__signature__.parameters if name.startswith(typed[2]))
            found = [SimpleCompletion(f"{name}=", type="param") for name in names]
        return {"completions": found}

    return match
