"""Windows is refused in one sentence. This is Linux under Windows's name, without its POSIX-only modules."""

import pytest

from support import spawn

AS_WINDOWS = "import runpy, sys\nsys.platform = 'win32'\nsys.modules.update(fcntl=None, resource=None)\n"


@pytest.mark.parametrize(
    "entry",
    [
        "import hostbridge",
        "from hostbridge.__main__ import main; main()",
        "runpy.run_module('hostbridge_kernel', run_name='__main__')",
    ],
)
async def test_windows_gets_one_sentence_that_points_to_wsl(entry):
    process = await spawn("-c", AS_WINDOWS + entry)
    (line,) = (await process.communicate())[1].decode().splitlines()
    assert "WSL" in line
    assert process.returncode == 1


async def test_a_program_that_can_do_without_hostbridge_can_catch_the_refusal():
    process = await spawn("-c", AS_WINDOWS + "try: import hostbridge\nexcept Exception: print('went on')")
    assert await process.communicate() == (b"went on\n", b"")
