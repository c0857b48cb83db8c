"""The programs in a folder or a file here: each `# %% name` section is one.

The guest's profile is trained on `everyday/` and `training/`. `held_out/` is only measured: tune nothing to it.
"""

import re
from pathlib import Path


def load_programs(files="*/*.py"):
    programs = {}
    for file in sorted(Path(__file__).parent.glob(files)):
        _, *parts = re.split(r"(?m)^# %% (.+)\n", file.read_text())
        programs.update(zip(parts[::2], parts[1::2], strict=True))
    return programs
