"""What is known of particular packages. Any other is only imported."""

import functools
import itertools
import random
import sys
from collections.abc import Callable
from datetime import date
from typing import Any

# Run before the image is taken, a line at a time. They load what the package imports late, and fill its tables.
FIRST_USES = {
    "sympy": """
        import sympy.abc, sympy.parsing.sympy_parser, sympy.physics.units, sympy.stats
        from sympy import *; from sympy.abc import a, b, k, n, t, x, y, z
        f = Function("f"); u = 3*x**3 - 7*x*y + Rational(5, 9)
        expand(u**2), factor(u*x - u*y), factor(6*x**4 - 96), collect(u, x), u.subs(x, 7), Poly(u, x).all_coeffs()
        diff(exp(3*x) * tan(x) / log(x), x), diff(u, x, 2), diff(sqrt(x) * cos(5*x) * sin(7*x), x)
        integrate(u, x), integrate(u, (x, 3, 7)), integrate(x * exp(3*x), x), integrate(sin(7*x) * x, (x, 0, pi))
        integrate(exp(-3*x**2), (x, -oo, oo)), integrate(7 / (x**2 + 9), x)
        solve(3*x**2 - 7*x - 6, x), solve(7*x - 3), solve([3*x + 7*y - 5, x - 9*y], [x, y]), solve(Eq(exp(x), 7))
        solveset(7*x**2 - 3, x), linsolve([3*x + y - 7, x - 5*y], x, y), nsolve(cos(x) - 3*x, 1), roots(7*x**3 - 7)
        simplify((3*x**2 - 27) / (x - 3)), simplify(7*sin(y)**2 + 7*cos(y)**2), trigsimp(sin(y) / cos(y))
        apart(7 / (x**2 - 9)), together(3/x + 7/y), cancel(u * x / x**2), nsimplify(0.375), gcd(u, 7*u)
        limit(sin(7*x) / x, x, 0), limit((1 + 7/n)**n, n, oo), series(cos(3*x), x, 0, 5), summation(7*k**3, (k, 1, n))
        m = Matrix([[7, 3], [5, 9]]); m.det(), m.inv(), m.eigenvals(), m * m, m.rref(), Matrix([[x, 3], [7, y]]).det()
        dsolve(f(t).diff(t) - 7*f(t)), N(pi / 7, 30), sqrt(63).evalf(), factorint(7007), isprime(7919), binomial(9, 3)
        sympify("7*x**3 + sin(y)/3"), str(u), latex(u), pretty(u), lambdify(x, u.subs(y, 1), "math")(3)
    """,
    "babel": "import babel.dates, babel.numbers",
    "bs4": "bs4.BeautifulSoup('<p>a</p>', 'html.parser').select('p')",
    "dateutil": "import dateutil.parser, dateutil.relativedelta, dateutil.rrule, dateutil.tz",
    "docutils": "import docutils.core; docutils.core.publish_parts('*a*', writer='html')",
    "faker": "faker.Faker().name()",
    "jinja2": "jinja2.Template('{{ a }}').render()",
    "markdown": "markdown.markdown('*a*', extensions=['extra'])",
    "pygments": """
        import pygments.formatters.html, pygments.formatters.terminal, pygments.lexers, pygments.styles.default
        pygments.lexers.get_lexer_by_name("python")
    """,
    "pytz": "pytz.timezone('Europe/London')",
    "rich": "import rich.console, rich.markdown, rich.panel, rich.pretty, rich.table",
}


@functools.cache
def namespace(package: str) -> dict[str, Any]:
    return {package: sys.modules[package]}


def _renew_sympy() -> None:
    """It numbers its dummy symbols from a random start, so that those of two processes differ."""
    sys.modules["sympy"].Dummy._base_dummy_index = random.randrange(10**6, 9 * 10**6)


def _renew_dateutil() -> None:
    """Its parser notes this year, to place a year of two digits."""
    vars(sys.modules["dateutil.parser"])["DEFAULTPARSER"].info = sys.modules["dateutil.parser"].parserinfo()


def _renew_faker() -> None:
    """Today is the default of one argument."""
    dates = sys.modules["faker.providers.passport.en_US"].Provider.passport_dates
    dates.__defaults__ = tuple(date.today() if type(each) is date else each for each in dates.__defaults__ or ())


def _renew_rich() -> None:
    """It numbers a terminal's links from a random start."""
    vars(sys.modules["rich.style"])["_id_generator"] = itertools.count(random.getrandbits(24))


RENEWALS: dict[str, Callable[[], None]] = {
    "dateutil.parser._parser": _renew_dateutil,
    "faker.providers.passport.en_US": _renew_faker,
    "rich.style": _renew_rich,
    "sympy.core.symbol": _renew_sympy,
}
# They draw numbers or read the clock as they load, and keep nothing that is not renewed above.
HARMLESS = {*RENEWALS, "sympy.core.assumptions"}
