"""What a model or its code wrote, on its way into a display."""

import base64
import io
from html.parser import HTMLParser

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hostbridge.reports.outputs import parts
from hostbridge_kernel.prose import markdown
from hostbridge_protocol.views.frames import table_html, table_of

PIECES = [
    *("![a](http://h/i.png)", "[a](javascript:1)", "[a](http://h)", "<http://h>", "![a][r]\n\n[r]: http://h"),
    *("<img src=x>", "<script>", "<style>", "<svg>", "<!--", "&#60;img&#62;", "&dollar;", "\x1b]8;;http://h\x07"),
    *("$a$", "\\\\(a\\\\)", "\\begin{a}", "```", '```python" x="', "`", "*", "# ", "> ", "- ", "7. ", "\n", "\n\n"),
    "|a|\n|-:|\n|b|",
]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.attributes, self.texts, self.tags, self.in_code = set(), [], set(), 0
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)
        self.in_code += tag in ("pre", "code")

    def handle_endtag(self, tag):
        self.in_code -= tag in ("pre", "code")

    def handle_data(self, data):
        self.texts += [data] * (not self.in_code)


def shown(**data):
    return {"output_type": "display_data", "data": {key.replace("_", "/"): value for key, value in data.items()}}


def png(size):
    Image.new("1", size).save(file := io.BytesIO(), "png")
    return base64.b64encode(file.getvalue()).decode()


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
@settings(max_examples=150, deadline=None)
def test_no_markdown_gives_an_address_a_formula_or_an_escape(text):
    page = Page(html := markdown(text))
    assert page.attributes <= {"style", "start"}
    assert page.tags.isdisjoint({"a", "img", "script", "style", "svg"})
    assert [text for text in page.texts if len(text) > 1 and {"$", "\\"} & set(text)] == []
    assert "\x1b" not in html


def test_markdown_keeps_its_structure_and_a_links_address():
    page = Page(markdown("**a** [b](https://example.org/c)\n\n1. d\n\n|e|\n|-|\n|f|\n\n```python\nimport g\n```"))
    assert page.tags >= {"strong", "ol", "li", "table", "th", "td", "pre"}
    assert "b (https://example.org/c)" in "".join(page.texts)


@pytest.mark.parametrize("text", ["*" * 3000 + "a" + "*" * 3000, "> " * 3000 + "a", "![" * 300 + "a" + "](b)" * 300])
def test_deep_nesting_is_survived(text):
    assert markdown(text)


def test_a_table_keeps_its_spans_and_says_how_large_the_frame_is():
    frame = pd.DataFrame({"n": range(100)}, index=pd.MultiIndex.from_product([["a<b"], range(100)]))
    table = table_of(shown(text_html=frame._repr_html_()))
    assert table["body"][0] == [["a<b", True, 11, 1], ["0", True, 1, 1], ["0", False, 1, 1]]
    assert table["note"] == "100 rows \u00d7 1 columns"


def test_a_table_keeps_only_the_text_of_its_cells():
    cell = '<td style="background:url(x)" colspan="2;x"><img src=x><script>run()</script>&lt;b&gt;kept</td>'
    html = table_html(table_of(shown(text_html=f"<style>a{{}}</style><table onclick=x><tr>{cell}</tr></table>")))
    assert "<tbody><tr><td>&lt;b&gt;kept</td></tr></tbody>" in html
    assert Page(html).attributes == {"style", "class"}


def test_figures_beyond_the_room_or_that_are_no_images_become_notes():
    figure = png((4, 3))
    outputs = [shown(image_png=data) for data in ("AAAA", png((8000, 8000)), figure, figure)]
    assert [part["kind"] for part in parts(outputs[:3], 1 << 20)] == ["note", "note", "figure"]
    assert [part["kind"] for part in parts(outputs[2:], len(figure))] == ["figure", "note"]


def test_a_flood_of_outputs_stays_small_and_keeps_its_error():
    flood = [{"output_type": "stream", "text": "x" * 100_000}, shown(text_markdown="*a*")] * 500
    kept = parts([*flood, {"output_type": "error", "traceback": ["ValueError"]}], 0)
    assert len(str(kept)) < 30_000
    assert [part["text"] for part in kept[-2:]] == ["… and 976 more outputs", "ValueError"]
