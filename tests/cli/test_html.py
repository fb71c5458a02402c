"""The report page, as a browser reads it."""

import math
import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from graphopt.cli.html import render_html
from graphopt.parity.verdict import TracePoint
from graphopt.report import Report, RewriteReport

NAME = """</title></svg><script>document.title='ran'</script><img src=x onerror="alert(1)">&amp;"""
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def count(self, tag, kind=None):
        return sum(name == tag and kind in (None, attrs.get("class")) for name, attrs in self.tags)


def report():
    points = [
        TracePoint("first", "Relu", 0, 2, error=0.0),
        TracePoint(NAME, NAME, -1, 1e5, error=1e-3),
        TracePoint("last", "Div", math.nan, math.nan, 4, math.inf),
    ]
    return RewriteReport(
        status="mismatch",
        reason=NAME,
        model=NAME,
        node=NAME,
        notes=(NAME,),
        nodes_before=1234,
        nodes_after=3,
        bytes_before=2048,
        bytes_after=1024,
        rules={NAME: 7},
        operators_before={"Relu": 1233, NAME: 1},
        operators_after={"Relu": 2, NAME: 1},
        _saved={NAME: 1231},
        _trace=points,
    )


def assert_shows_the_report(page):
    assert page.count("script") == page.count("img") == page.count("link") == 0
    assert page.texts.count(NAME) == 5  # reason, note, node, operator and rule
    assert {"1,234 → 3", "1,233", "1,231", "dashed: float16 limit"} <= set(page.texts)
    assert f"{NAME} ({NAME}): -1 to 1e+05, error 0.001" in page.texts
    assert (page.count("path", "range"), page.count("circle", "error"), page.count("circle", "bad")) == (
        3,
        2,
        2,
    )


def test_names_stay_text():
    assert_shows_the_report(Page(render_html(report())))


@pytest.mark.skipif(BROWSER is None, reason="Chromium is not installed")
def test_in_a_browser(tmp_path):
    (path := tmp_path / "report.html").write_text(render_html(report()), "utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [BROWSER, *flags, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", path.as_uri()]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    assert_shows_the_report(Page(done.stdout))


def test_a_long_graph_keeps_its_worst_node():
    points = [TracePoint(f"n{k}", "Add", 0, 1, error=0.5 if k == 7777 else 1e-7) for k in range(20000)]
    source = render_html(Report(status="verified", _trace=points))
    assert "n7777 (Add)" in source
    assert len(source) < 200_000
