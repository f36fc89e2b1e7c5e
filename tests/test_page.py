"""The HTML report, in Chromium."""

import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from recorded_program import OPS, TRAIN

HOSTILE = "<img src=x onerror=alert(1)></td><script>alert(2)</script>{{ 7 * 7 }}"


@pytest.fixture
def browse():
    """Opens a page, and sees to it that the page asks for nothing and has no markup of the program's."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    assert executable, "these tests need Chromium; `make test` installs it on Debian"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable)

        def open_page(path, **options):
            page, requests = browser.new_page(**options), []
            page.on("request", lambda request: requests.append(request.url))
            page.goto(path.as_uri())
            assert requests == [path.as_uri()] and page.locator("script, img").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            return page

        yield open_page
        browser.close()


def lightness(page, selector, name):
    colour = page.locator(selector).first.evaluate(f"node => getComputedStyle(node).{name}")
    return sum(map(int, re.findall(r"\d+", colour)[:3])) / 765


def test_the_page_of_a_diff(recorded, browse, tmp_path):
    recorded.write("hostile.py", TRAIN.replace("# swap", f"# {HOSTILE}"))
    recorded.record("<b>", *OPS, "hostile.py", HOSTILE, FAULT="swap", OMP_NUM_THREADS="1")
    recorded.report("diff", "--html", str(tmp_path / "page.html"), "clean", "<b>")
    page = browse(tmp_path / "page.html")
    assert page.inner_text("h1") == "diverges: the runs part at step 37, with 2 suspects"
    assert "weight[[0, 1]] = weight[[1, 0]]  # " + HOSTILE in page.inner_text(".finding pre")
    page.click(".ops summary")
    assert "only in <b> (the first)" in page.inner_text(".ops .marked")
    assert page.locator("#timeline rect title").all_text_contents() == [
        "steps 0 to 36: same",
        "steps 37 to 100: differs",
    ]
    widths = page.locator("#losses path, #growth path").evaluate_all("paths => paths.map(p => p.getBBox().width)")
    assert len(widths) == 3 and widths[0] == widths[1] > widths[2] > 100
    marked = page.locator("#environments .marked").all_inner_texts()
    assert any(row.split() == ["threads/PyTorch", "(differs)", "2", "1"] for row in marked)
    assert any(HOSTILE in row for row in marked)

    dark = browse(tmp_path / "page.html", color_scheme="dark", viewport={"width": 360, "height": 700})
    assert lightness(page, "body", "backgroundColor") > 0.9 > 0.2 > lightness(page, "body", "color")
    assert lightness(dark, "body", "backgroundColor") < 0.2 < 0.8 < lightness(dark, "body", "color")


def test_the_page_of_a_check_shows_its_experiments(project, browse):
    report = project.check("--html", "page.html", project.copy("tagger_vocab.py"))
    page = browse(project.folder / "page.html")
    assert "hash-order (software), proved" in page.inner_text(".finding h3")
    assert "enumerate(set(words))" in page.inner_text(".finding pre")
    rows = page.locator("#experiments tr").all_inner_texts()[1:]
    assert len(rows) == report["runs"] and "differs from run 1 at step 0" in rows[1]
    assert page.locator("#losses path").count() == 2 and page.locator(".ops .marked").count() == 1


def test_the_page_of_a_pass_shows_what_a_certificate_does(recorded, browse, tmp_path):
    recorded.report("verify", "--html", str(tmp_path / "page.html"), "clean", "train.py")
    text = browse(tmp_path / "page.html").inner_text("#attestation")
    assert recorded.final_fingerprint in text and "train.py" in text and "does not show" in text


def test_the_pages_of_checkpoints_and_of_errors(project, browse):
    project.python("-c", f"import numpy as np; [np.savez(n, **{{{HOSTILE!r}: [ord(n) / 2]}}) for n in 'ab']")
    project.report("diff", "--html", "page.html", "a.npz", "b.npz")
    assert HOSTILE in browse(project.folder / "page.html").inner_text("#tensors")
    project.report("diff", "--html", "page.html", "a.npz", "gone")
    assert browse(project.folder / "page.html").inner_text("h1") == "inconclusive: there is no file gone"


def test_the_timeline_of_a_check_follows_the_rules_of_its_verdict(project, browse):
    project.write(
        "train.py",
        """
        import random, time, torch
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        for step in range(6):
            start = time.perf_counter()
            model(torch.ones(2)).sum().backward()
            if step == 1:
                torch.save(torch.tensor(time.perf_counter() - start), "seconds.pt")
            if step == 3:
                print(torch.tensor(random.random()).item())
        """,
    )
    [finding] = project.check("--html", "page.html", "train.py")["findings"]
    assert (finding["cause"], finding["first_difference"]["step"]) == ("unseeded-rng", 4)
    # The save that was shown to be a timing is no difference there, and the value that is read out is one.
    titles = browse(project.folder / "page.html").locator("#timeline rect title").all_text_contents()
    assert titles[:2] == ["steps 0 to 3: same", "steps 4 to 4: differs"]
    # The second run is stopped once it is seen to differ, so it may not have reached the later steps.
    assert {title.partition(": ")[2] for title in titles[2:]} <= {"same", "not compared"}


def test_the_page_of_a_comparison(project, browse, tmp_path):
    source = (Path(__file__).parents[1] / "examples/attention.py").read_text()
    project.write("a.py", source.replace("WIDTH**0.5", f"WIDTH**0.5  # {HOSTILE}"))
    project.report("compare", "--html", str(tmp_path / "page.html"), "a.py", "a.py --attention manual")
    page = browse(tmp_path / "page.html")
    assert page.inner_text("h1") == "diverges: the two programs part at step 0"
    first, second = (page.locator(f".finding .{side}") for side in ("first", "second"))
    assert "scaled_dot_product_attention" in first.inner_text() and HOSTILE in second.inner_text()
    assert first.bounding_box()["y"] == second.bounding_box()["y"]
    heights = page.locator("#forward path").evaluate_all("paths => paths.map(p => p.getBBox().height)")
    assert heights[2] > 3 * max(heights[:2]) > 0  # The distance jumps, and neither error does.
    assert page.locator("#forward .marker").count() == 1 and page.locator("#backward path").count() == 3
    page.click("#layers summary")
    assert f"a.py:{project.line('a.py', 'scores =')}" in page.inner_text("#layers .marked")
    browse(tmp_path / "page.html", viewport={"width": 360, "height": 700})
