"""A traceback as its reader needs it: the lines that they wrote, and the error."""

import traceback
from collections.abc import Callable


def own_frames(error: BaseException, name_of: Callable[[str], str | None]) -> traceback.TracebackException:
    """`name_of` gives the name to show for a file of the reader's, and None for a library's."""
    summary = traceback.TracebackException.from_exception(error, lookup_lines=False)
    chain = [summary]
    for link in chain:
        frames = []
        for frame in link.stack:
            if name := name_of(frame.filename):
                _ = frame.line  # read while the frame still has the name under which its source is kept
                frame.filename = name
                frames.append(frame)
        link.stack[:] = frames
        chain += [other for other in (link.__cause__, link.__context__, *(link.exceptions or ())) if other]
    return summary
