"""Tries popular pure-Python packages in one guest: `python benchmarks/packages.py [NAME ...]`. Install them first.

Each has a real use, which must give what it gives natively. The time is the median of a fresh Run, after a pause.
"""

import asyncio
import statistics
import sys

from harness import show_time, timed

from hostbridge import Sandbox

USES = {
    "attrs": """
import attrs
@attrs.define
class Point:
    x: int = attrs.field(validator=attrs.validators.gt(0))
result = attrs.asdict(attrs.evolve(Point(1), x=2))""",
    "babel": """
import babel.dates, babel.numbers, datetime
result = [babel.dates.format_date(datetime.date(2024, 3, 1), locale="de"), babel.numbers.format_currency(1e3, "EUR", locale="fr")]""",
    "beautifulsoup4": """
import bs4
result = [a["href"] for a in bs4.BeautifulSoup("<ul><li><a href=x>1</a><li><a href=y>2", "html.parser").select("li a")]""",
    "docutils": """
import docutils.core
result = docutils.core.publish_parts("Some **bold** text\\n\\n- one\\n- two", writer="html")["body"]""",
    "faker": """
import faker
fake = faker.Faker(); fake.seed_instance(1)
result = [fake.name(), fake.address()]""",
    "fsspec": """
import fsspec
with fsspec.open("memory://a.gz", "wt", compression="gzip") as file: file.write("text")
with fsspec.open("memory://a.gz", "rt", compression="infer") as file: result = file.read()""",
    "httpx": """
import httpx
client = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(200, json=dict(request.url.params))))
result = client.get("https://example.invalid/", params={"q": "é"}).json()""",
    "humanize": """
import humanize
result = [humanize.naturalsize(123456789), humanize.intword(12_000_000), humanize.precisedelta(3725)]""",
    "jinja2": """
import jinja2
result = jinja2.Template("{% for n in items %}{{ n | e }},{% endfor %}").render(items=["<a>", 2])""",
    "loguru": """
from loguru import logger
result = []; logger.remove(); logger.add(lambda line: result.append(str(line)), format="{level} {message}")
logger.info("{} rows", 3)""",
    "markdown": """
import markdown
result = markdown.markdown("# Title\\n\\na | b\\n--|--\\n1 | 2", extensions=["tables"])""",
    "more-itertools": """
import more_itertools
result = list(more_itertools.chunked(more_itertools.unique_everseen("abracadabra"), 2))""",
    "mpmath": """
import mpmath
mpmath.mp.dps = 40
result = str(mpmath.zeta(3))""",
    "networkx": """
import networkx
result = networkx.shortest_path(networkx.karate_club_graph(), 16, 26)""",
    "openpyxl": """
import io, openpyxl
book, file = openpyxl.Workbook(), io.BytesIO(); book.active.append(["a", 1.5]); book.save(file)
result = [list(row) for row in openpyxl.load_workbook(file).active.values]""",
    "pint": """
import pint
result = round(pint.UnitRegistry()("3 miles / hour").to("m/s").magnitude, 5)""",
    "pygments": """
import pygments, pygments.formatters, pygments.lexers
result = pygments.highlight("def f(): pass", pygments.lexers.get_lexer_by_name("python"), pygments.formatters.HtmlFormatter())""",
    "pyparsing": """
import pyparsing as p
result = p.DelimitedList(p.common.number).parse_string("1, 2.5, 3").as_list()""",
    "pypdf": """
import io, pypdf
writer, file = pypdf.PdfWriter(), io.BytesIO(); writer.add_blank_page(200, 300); writer.write(file)
result = [float(page.mediabox.height) for page in pypdf.PdfReader(file).pages]""",
    "python-dateutil": """
from dateutil import parser, relativedelta, tz
result = str((parser.parse("31 Jan 24 10:00 UTC") + relativedelta.relativedelta(months=1)).astimezone(tz.UTC))""",
    "pytz": """
import datetime, pytz
result = pytz.timezone("Asia/Tokyo").localize(datetime.datetime(2024, 1, 1)).isoformat()""",
    "pyyaml": """
import yaml
result = yaml.safe_dump(yaml.safe_load("a: [1, {b: yes}]"))""",
    "rdflib": """
import rdflib
graph = rdflib.Graph().parse(data="<a:x> <a:knows> <a:y> .", format="turtle")
result = [str(row.o) for row in graph.query("select ?o { ?s <a:knows> ?o }")]""",
    "requests": """
import requests
request = requests.Request("POST", "https://example.invalid/", params={"q": "é"}, json=[1], auth=("a", "b")).prepare()
result = [request.url, request.body, request.headers["Authorization"]]""",
    "rich": """
import io, rich.console, rich.table
table = rich.table.Table("name", "n"); table.add_row("tea", "3")
console = rich.console.Console(file=io.StringIO(), width=40); console.print(table)
result = console.file.getvalue()""",
    "sortedcontainers": """
import sortedcontainers
result = list(sortedcontainers.SortedDict({3: "c", 1: "a", 2: "b"}).irange(2))""",
    "sqlglot": """
import sqlglot
result = sqlglot.transpile("select top 3 a from t", read="tsql", write="postgres")""",
    "sympy": """
import sympy
x = sympy.Symbol("x")
result = str(sympy.diff(sympy.expand((x + 2) ** 4) * sympy.sin(x), x))""",
    "tabulate": """
import tabulate
result = tabulate.tabulate([["tea", 3], ["milk", 1.5]], ["item", "price"], tablefmt="github")""",
    "tqdm": """
import io, tqdm
result = sum(tqdm.tqdm(range(100), file=io.StringIO()))""",
    "xlsxwriter": """
import xlsxwriter, tempfile, zipfile
with tempfile.TemporaryDirectory() as folder:
    with xlsxwriter.Workbook(f"{folder}/a.xlsx") as book: book.add_worksheet().write_row(0, 0, ["a", 1, "=B1*2"])
    result = zipfile.ZipFile(f"{folder}/a.xlsx").read("xl/worksheets/sheet1.xml")""",
}


async def main(names):
    failures = 0
    async with Sandbox(packages=names) as sandbox:
        for name in names:
            exec(USES[name], native := {"__name__": "__main__"})
            response = await sandbox.run(USES[name])
            if response.result == native["result"]:
                samples = await timed(lambda name=name: sandbox.run(USES[name]), times=9, gap=0.02)
                print(f"{name:20} {show_time(statistics.median(samples))}", flush=True)
            else:
                failures += 1
                print(f"{name:20} FAILS: {response.error or response.result}", flush=True)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(asyncio.run(main(sys.argv[1:] or list(USES))))
