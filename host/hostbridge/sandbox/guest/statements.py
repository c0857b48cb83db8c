"""Finds the top-level statements that are complete in source that is still arriving."""

import ast
import codeop
import io
import re
import warnings

_FLAGS = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT | ast.PyCF_ONLY_AST
# A line that starts like this belongs to the statement above it, or says nothing about it.
CONTINUES = re.compile(r"[\s#)\]}]|(?:else|elif|except|finally)\b")


class StatementBuffer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.begun = False
        self._partial = ""
        self._done = 0  # lines already handed out
        self._discarding = False

    def take(self, text: str, complete: bool) -> list[ast.Module]:
        """Add `text`, and return what can now run. With `complete`, that is all the rest."""
        self.begun = True
        lines = io.StringIO(self._partial + text, newline="").readlines()
        self._partial = lines.pop() if lines and not complete and not lines[-1].endswith("\n") else ""
        seen = len(self.lines)
        self.lines += lines
        if self._discarding:
            return []
        tree = self._parse(len(self.lines)) if complete else self._settled(seen)
        return [tree] if tree and tree.body else []

    def discard_the_rest(self) -> None:
        """The program has exited."""
        self._discarding = True

    def _settled(self, seen: int) -> ast.Module | None:
        """The longest run of waiting lines that no later text can change the meaning of."""
        starts = [at for at in range(seen, len(self.lines)) if not CONTINUES.match(self.lines[at])]
        if len(self.lines) > seen and (starts or not self.lines[-1][0].isspace()):
            starts.append(len(self.lines))
        for end in reversed(starts[-3:]):
            if end <= self._done or not self._closed(end):
                continue
            before = self._done
            tree = self._parse(end)
            # A compound statement stays open until a line follows that cannot continue it.
            if end < len(self.lines) or not (tree.body and {"body", "cases"} & set(tree.body[-1]._fields)):
                return tree
            self._done = before
        return None

    def _closed(self, end: int) -> bool:
        with warnings.catch_warnings(action="ignore"):
            try:
                source = "".join(self.lines[self._done : end])
                compiler = codeop.CommandCompiler()
                compiler.compiler.flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
                return compiler(source, symbol="exec") is not None
            except SyntaxError:
                return False  # reported, with its line, once the source is complete

    def _parse(self, end: int) -> ast.Module:
        source = "".join(self.lines[self._done : end])
        try:
            tree: ast.Module = compile(source, "<sandbox>", "exec", _FLAGS)
        except SyntaxError as error:
            error.lineno = (error.lineno or 1) + self._done
            error.end_lineno = error.end_lineno and error.end_lineno + self._done
            raise
        if self._done:
            ast.increment_lineno(tree, self._done)
        self._done = end
        return tree
