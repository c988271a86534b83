"""The built site, opened from disk, on a phone and on a laptop."""

import os
import re
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

import nbformat
import pytest
from playwright.sync_api import expect

ROOT = Path(__file__).parents[2]
SITE = Path(os.environ.get("FP8_COURSE_SITE", ROOT / "build/html"))
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
PAGES = [*NOTEBOOKS, *sorted(ROOT.glob("docs/*.md")), ROOT / "CHANGELOG.md"]
each_width = pytest.mark.parametrize("width", [390, 1280])


def address(path):
    return (SITE / path.relative_to(ROOT)).with_suffix(".html").as_uri()


def file_at(url):
    return Path(url2pathname(urlsplit(url).path))


@cache
def ids_in(path):
    return set(re.findall(r'\bid="([^"]+)"', path.read_text("utf-8")))


def hrefs(page, selector):
    return page.locator(selector).evaluate_all("links => links.map(link => link.href)")


@pytest.fixture
def visit(new_page):
    def visit(path, width=1280, **options):
        page = new_page(width, **options)
        page.goto(address(path))
        return page

    return visit


@each_width
@pytest.mark.parametrize("path", [ROOT / "README.md", *PAGES], ids=lambda path: path.stem)
def test_a_page_fits_and_is_whole(visit, path, width):
    page = visit(path, width)
    page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    cut_off = """tables => tables.filter(table => {
        const box = table.closest(".text_html, .table-wrapper") ?? table.parentElement;
        box.scrollLeft = box.scrollWidth;
        return table.getBoundingClientRect().right > innerWidth + 1;
    }).map(table => table.innerText)"""
    assert not page.locator("article table").evaluate_all(cut_off)
    ids = re.findall(r'\bid="([^"]+)"', page.inner_html("article"))
    assert len(ids) == len(set(ids))
    for alt in page.locator("article img").evaluate_all("images => images.map(image => image.alt)"):
        assert len(alt.split()) > 3, "describe the figure"
    for link in hrefs(page, "article a[href]:not([href^=http])"):
        target, anchor = file_at(link), unquote(urlsplit(link).fragment)
        assert target.is_file() and (not anchor or anchor in ids_in(target)), link
    page.evaluate("document.querySelectorAll('.cell, pre, code').forEach(code => code.remove())")
    assert not re.findall(r"\$.*\$|\\[a-z]{2,}", page.inner_text("article")), "LaTeX as text"


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_chapter(visit, path):
    page, place = visit(path), NOTEBOOKS.index(path)
    (download,) = hrefs(page, "a[download]:has-text('Download this notebook')")
    assert file_at(download).read_bytes() == path.read_bytes()
    assert "COURSE_SOURCE = " not in page.text_content("article")
    assert "Not started yet" not in "".join(page.locator(".cell_output").all_text_contents())
    assert "import torch" in page.text_content("article")
    assert not re.search(r"^(Previous|Next): ", page.inner_text("article"), re.M)
    assert hrefs(page, ".prev-page") == [address([ROOT / "README.md", *PAGES][place])]
    assert place == len(NOTEBOOKS) - 1 or hrefs(page, ".next-page") == [address(PAGES[place + 1])]
    cells = nbformat.read(path, 4).cells
    checks = page.locator(".tag_hide-input")
    assert checks.count() == sum("hide-input" in cell.metadata.get("tags", []) for cell in cells)
    for check in checks.all():
        assert not check.locator(".cell_input").is_visible()
        check.locator("summary").click()
        assert check.locator(".cell_input").is_visible()


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_solution_unfolds_with_its_output(visit, path):
    folds = visit(path).locator("details:has(> summary:text-is('Solution'))").all()
    assert folds
    for fold in folds:
        output = fold.locator(".cell_output")
        assert not output.is_visible()
        fold.locator("summary").click()
        assert output.is_visible() and "This solution ran on" in fold.inner_text()


def test_a_glossary_term_opens_its_section(visit):
    page = visit(ROOT / "docs/glossary.md")
    page.get_by_role("link", name="CUDA graph").click()
    expect(page.get_by_role("heading", name="Capture a CUDA graph")).to_be_in_viewport()


def test_the_navigation_lists_every_page_once(visit):
    listed = hrefs(visit(ROOT / "README.md"), ".sidebar-tree a")
    assert sorted(listed) == sorted(map(address, PAGES))


@each_width
def test_a_tap_or_enter_enlarges_a_figure(visit, width):
    page = visit(NOTEBOOKS[2], width, has_touch=True)
    figure, large = page.locator(".cell_output button img").first, page.locator("dialog img")
    figure.tap()
    assert large.bounding_box()["width"] > figure.bounding_box()["width"]
    assert large.evaluate("image => image.width >= image.naturalWidth")
    page.touchscreen.tap(width / 2, 422)
    assert not large.is_visible()
    figure.locator("..").press("Enter")
    assert large.is_visible()
    page.keyboard.press("Escape")
    assert not large.is_visible()


def test_formulas_are_drawn_as_mathematics(visit):
    formulas = visit(NOTEBOOKS[2]).locator("article math")
    assert formulas.first.evaluate("formula => formula instanceof MathMLElement")
    assert formulas.locator("msup").count()


@pytest.mark.parametrize(("chapter", "left", "right"), [(6, "log", "p"), (10, "time", "=")])
def test_a_formula_keeps_its_spaces(visit, chapter, left, right):
    formula = visit(NOTEBOOKS[chapter]).locator("math", has_text=left + right)
    ink = """part => {
        const range = new Range();
        range.selectNodeContents(part);
        return range.getBoundingClientRect().toJSON();
    }"""
    word = formula.get_by_text(left).first
    first, second = word.evaluate(ink), word.locator("xpath=following-sibling::*[1]").evaluate(ink)
    assert 2 < second["left"] - first["right"] < 6


@pytest.mark.parametrize("path", [ROOT / "docs/results.md", NOTEBOOKS[6]], ids=["docs", "notebook"])
def test_a_table_says_so_when_it_hides_columns(visit, path):
    page, hidden = visit(path), []
    is_cut = "box => box.scrollWidth > box.clientWidth + 1"
    for width in 1280, 390:
        page.set_viewport_size({"width": width, "height": 844})
        hidden.append(0)
        for box in page.locator("article :is(.table-wrapper, .text_html:has(.dataframe))").all():
            hint = box.locator("xpath=preceding-sibling::*[1][contains(., 'Scroll sideways')]")
            expect(hint).to_be_visible(visible=(cut := box.evaluate(is_cut)))
            hidden[-1] += cut
    assert hidden[0] < hidden[1]


@pytest.mark.parametrize(
    ("query", "found"), [("448", True), ("E4M3 448", True), ("scale", True), ("scale 98761", False)]
)
def test_search_finds_numbers_too(new_page, query, found):
    page = new_page()
    # Sphinx fetches each result's excerpt, which a browser refuses for a page on disk.
    page.add_init_script("window.fetch = async () => new Response('')")
    page.goto(f"{(SITE / 'search.html').as_uri()}?q={query}")
    expect(page.locator(".search-summary")).to_contain_text("found" if found else "did not match")
    results = {file_at(link).stem for link in hrefs(page, ".search a")}
    assert (NOTEBOOKS[2].stem in results) == found


@each_width
def test_the_name_of_a_source_file_leads_to_its_code(visit, width):
    page = visit(ROOT / "docs/helpers.md", width)
    page.locator("article a[href$='.py.html']").first.click()
    page.wait_for_url("**/*.py.html")
    code = (ROOT / page.inner_text("article h1")).read_text("utf-8")
    assert page.text_content("article pre").strip() == code.strip()
    assert page.evaluate("document.documentElement.scrollWidth") <= width


@each_width
@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_explorers_work_in_their_chapters(visit, width, theme):
    page = visit(NOTEBOOKS[2], width, color_scheme=theme)
    page.locator("#e4m3 button").first.click()
    assert page.input_value("#number") == "-0.3125"
    page.fill("#number", "1e-999")
    assert page.inner_text("#fp32 span") == "0 (underflow: lost)"
    color = "element => getComputedStyle(element).color"
    assert page.locator("#number").evaluate(color) == page.locator("article").evaluate(color)
    page = visit(NOTEBOOKS[7], width, color_scheme=theme)
    page.locator("input#batch").press("Home")
    assert "1,024 tokens" in page.inner_text("#saving")
    page.get_by_text("Backward ends").click()
    assert page.inner_text(".explorer-memory caption") == "Backward ends"
