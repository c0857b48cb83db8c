"""The everyday programs in `everyday/`: each `# %% name` section is one, with its own asserts."""

import re
from pathlib import Path


def load_programs():
    programs = {}
    for file in sorted(Path(__file__).with_name("everyday").glob("*.py")):
        _, *parts = re.split(r"(?m)^# %% (.+)\n", file.read_text())
        programs.update(zip(parts[::2], parts[1::2], strict=True))
    return programs
