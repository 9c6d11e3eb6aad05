import json
import os
import re
import shutil
import subprocess
import sys
from html import unescape

import pytest

from pytest_graphsnap.report.account import describe_snapshot
from pytest_graphsnap.report.formats import documents
from pytest_graphsnap.report.pictures.page import with_page
from tests.cli.helpers import net
from tests.report.records import changed, odd_records
from tests.support import parse

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --allow-file-access-from-files "
    "--window-size=1280,900"
)
#: The report allows no script, so this page looks at it from outside.
PROBE = """<!DOCTYPE html>
<iframe src="report.html" width="1200" height="800"></iframe><pre id="found"></pre>
<script>
onload = () => {
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  const branch = page.querySelector(".tree details"), child = branch.children[1];
  const shown = [child.checkVisibility()];
  branch.querySelector("summary").click();
  shown.push(child.checkVisibility());
  const [before, after] = ["td.removed", "td.added"].map(s => all(s)[0].getBoundingClientRect());
  found.textContent = JSON.stringify({
    shown,
    text: page.body.innerText,
    pictures: all("img").map(image => image.naturalWidth > 0),
    sideBySide: before.top === after.top && before.right < after.left,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    elements: all("*").length,
    outside: all("script, link, [href]:not([href^='#']), [src]:not([src^='data:'])").length,
  });
};
</script>"""


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
def test_in_a_browser_with_10_000_nodes_and_odd_names(tmp_path):
    pytest.importorskip("pygraphviz")
    # Only the loop and the table depend on the depth, so a small capture can be stretched.
    old, new = (
        net(depth=3, approximate=how).replace("{0..2}", "{0..2499}").replace("(3)", "(2500)")
        for how in ("none", "tanh")
    )
    # A renamed one has a section of its own, beside its cause's.
    records = [changed(old, new, pages=True, status="renamed"), *odd_records(pages=True)]
    added = parse(old)._snapshot
    records.append(with_page(describe_snapshot(added, "new.gsnap", "added"), added))
    (tmp_path / "report.html").write_text(documents.render(records, "html"), encoding="utf-8")
    (tmp_path / "probe.html").write_text(PROBE)
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    command = [CHROMIUM, *FLAGS.split(), *["--no-sandbox"] * as_root]
    command += [f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    done = subprocess.run(
        [*command, (tmp_path / "probe.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    found = json.loads(unescape(re.search(r'id="found">(.*?)</pre>', done.stdout, re.DOTALL)[1]))
    text, elements = found.pop("text"), found.pop("elements")
    assert found == {
        "shown": [True, False],
        "pictures": [True] * 3,
        "sideBySide": True,
        "overflows": False,
        "outside": 0,
    }
    assert "1 change in 2,500 layers" in text
    assert "<img src=x onerror=alert(1)>&lt;" in text
    assert elements < 2000


def test_users_text_is_escaped():
    page = documents.render(odd_records(pages=True), "html")
    assert "&lt;img src=x onerror=alert(1)&gt;&amp;lt;" in page
    assert "<img src=x" not in page
    assert "\x1b" not in page


def test_without_a_layout_engine_the_rest_is_kept(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    monkeypatch.setenv("PATH", "")
    page = documents.render([changed(net(), net(approximate="tanh"), pages=True)], "html")
    assert "<img" not in page
    for text in ("pip install pygraphviz", "3 equal layers", "<ins>, approximate="):
        assert text in page


def test_what_happens_to_the_outputs_stands_under_the_headline():
    report = changed(net(), net(approximate="tanh"))
    page = documents.render([report], "html")
    assert f'{report.summary}</b></p>\n<p class="results">outputs differ by' in page
