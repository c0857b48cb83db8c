"""The code of a conversation as one cell."""

import pytest

from hostbridge.agents.script import as_one_cell
from hostbridge.records.rows import CellRow

VALUE = [{"output_type": "execute_result", "data": {"text/plain": "1"}}]
FIGURE = [{"output_type": "display_data", "data": {"image/png": "AAAA"}}]


def cell(code, outputs=(), fails_at=None):
    error = [{"output_type": "error", "traceback": [f'  File "<cell 1>", line {fails_at}, in <module>']}]
    return code, "error" if fails_at else "ok", error if fails_at else list(outputs)


def kept(earlier, last, given=None):
    cells = [cell(one) if isinstance(one, str) else one for one in (*earlier, *last)]
    rows = [CellRow("a", n, None, code, status, 0, 0, outputs) for n, (code, status, outputs) in enumerate(cells, 1)]
    return as_one_cell(rows, {row.number for row in rows[len(earlier) :] if row.status == "ok"}, given or [])


@pytest.mark.parametrize(
    ("earlier", "last", "expected"),
    [
        (["import math\nunused = 1\nr = 2\nprint(r)"], ["math.pi * r"], "import math\nr = 2\nmath.pi * r"),
        (["x = 1", "x = 2"], ["print(x)"], "x = 2\nprint(x)"),
        (["x = 1", "x += 2", "x = x * 2"], ["print(x)"], "x = 1\nx += 2\nx = x * 2\nprint(x)"),
        (["x = [1]", "x.append(2)\nx.count(1)", "x[0] = 5"], ["x"], "x = [1]\nx.append(2)\nx[0] = 5\nx"),
        (["d = {}\nd.setdefault(1, []).append(2)"], ["d"], "d = {}\nd.setdefault(1, []).append(2)\nd"),
        (["a = [1]\nb = a\nb.append(2)"], ["a"], "a = [1]\nb = a\nb.append(2)\na"),
        (["a = [{}]", "for b in a:\n    b[1] = 2"], ["a"], "a = [{}]\nfor b in a:\n    b[1] = 2\na"),
        (["n = 0", "for i in (1, 2):\n    n += i"], ["n"], "n = 0\nfor i in (1, 2):\n    n += i\nn"),
        (["def f():\n    return k", "k = 3"], ["f()"], "def f():\n    return k\nk = 3\nf()"),
        (["s = []\ndef f():\n    s.append(1)", "f()"], ["s"], "s = []\ndef f():\n    s.append(1)\nf()\ns"),
        (["limit = 1"], ["df.query('a > @limit')"], "limit = 1\ndf.query('a > @limit')"),
        (["import os.path"], ["os.path.sep"], "import os.path\nos.path.sep"),
        (["a = 1; b = 2"], ["b"], "b = 2\nb"),
        ([], [cell("import math\nx = 1\nboom\nx = 2", fails_at=3), "math.e + x"], "import math\nx = 1\nmath.e + x"),
        ([], ["import re\nx = 1", "import re\n# Why.\nfinish(x + 1)\nnever"], "import re\nx = 1\n# Why.\nx + 1"),
        ([], ["x = 1\nfinish('Done.')"], "x = 1"),
        ([], ["if True:\n    finish(1)"], "if True:\n    display(1)"),
        ([], [cell("x = 1\nx", VALUE), cell("x + 1", VALUE)], "x = 1\ndisplay(x)\nx + 1"),
        ([], ["import matplotlib\nmatplotlib.use('Agg')\n!ls\nx = 1"], "import matplotlib\n!ls\nx = 1"),
        (
            ["import matplotlib.pyplot as plt\nplt.plot([0])"],
            [cell("plt.plot([1])", FIGURE), cell("plt.plot([2])", FIGURE)],
            "import matplotlib.pyplot as plt\nplt.plot([1])\nplt.show()\nplt.plot([2])",
        ),
    ],
)
def test_a_turn_comes_with_just_what_it_needs(earlier, last, expected):
    assert kept(earlier, last) == expected


HELPER = "def clean(d):\n    d['mass'] = d['mass'] / 1000\n    return d"
SHOW = "seen = df['mass']"


@pytest.mark.parametrize(
    ("earlier", "last", "given", "expected"),
    [
        (["df['mass'] /= 1000"], [SHOW], [0], 6.0),
        ([HELPER, "out = clean(df)"], [SHOW], [0], 6.0),
        ([HELPER, "print(clean(df))"], [SHOW], [0], 6.0),
        (["tables = [df]", "for d in tables:\n    d['mass'] /= 1000"], [SHOW], [0], 6.0),
        ([cell("for c in ['mass', 'nope']:\n    df[c] /= 1000", fails_at=2)], [SHOW], [0], 6.0),
        ([cell("df = {'mass': 1}; df['nope']", fails_at=1)], [SHOW], [0], 1),
        (["df = {'mass': 1}; n = df['mass']"], ["seen = df['mass'] - n"], [0, 1], 5999),
        (["df = {'mass': 1}"], [SHOW], [0, 1], 6000),
        (
            ["def half(df):\n    return df['mass'] / 2", "df['mass'] -= 2"],
            ["seen = f\"{df['mass']} {half(df=df)}\""],
            [0],
            "5998 2999.0",
        ),
        (["import random\nrng = random.Random(1)", "print(rng.randint(1, 99))"], ["seen = rng.randint(1, 99)"], [], 73),
    ],
)
def test_it_gives_what_the_agent_got_however_often_it_is_run(earlier, last, given, expected):
    code, variables = kept(earlier, last, [("df", after) for after in given]), {"df": {"mass": 6000}}
    for _ in range(2):
        exec(code, variables)
        assert (variables["seen"], variables["df"]) == (expected, {"mass": 6000}), code
