import asyncio
import itertools
import sys

from hostbridge.util.courtesy import giving_way
from hostbridge.util.threads import in_thread
from support import until


async def test_a_threads_import_waits_for_a_quiet_moment_and_leaves_no_trace(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    counter, looks, busy = itertools.count(), [], True
    before = list(sys.meta_path), sys.getswitchinterval()

    def activity():
        looks.append(None)
        return busy and next(counter)

    def work():
        with giving_way(activity):
            __import__("imported_late")

    importing = asyncio.create_task(in_thread(work))
    await until(lambda: len(looks) > 4)
    assert "imported_late" not in sys.modules
    busy = False
    await importing
    assert sys.modules.pop("imported_late")
    assert sys.meta_path == before[0]
    assert round(sys.getswitchinterval(), 5) == round(before[1], 5)
