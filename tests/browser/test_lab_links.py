"""Click links to sections in JupyterLab."""

import pytest
from playwright.sync_api import expect
from test_lab import server  # noqa: F401 (a fixture)


@pytest.mark.parametrize(
    ("start", "link", "heading"),
    [
        ("README.md", "#does-it-learn", "Does it learn?"),
        ("docs/your-model.md", "#the-forecasts-errors", "The forecast's errors"),
        ("docs/results.md", "#fine-tuning-a-llama", "Fine-tuning a Llama"),
        ("docs/glossary.md", "#Write-a-rounder", "Write a rounder"),
        ("docs/glossary.md", "#1.-The-Hadamard-rotation", "1. The Hadamard rotation"),
        ("docs/glossary.md", "#Real-text,-in-pairs", "Real text, in pairs"),
        ("docs/cheat-sheet.md", "-and-after-it", "Failures 2 and 3: during a spike, and after it"),
    ],
)
def test_a_link_opens_its_section(browser, server, start, link, heading):  # noqa: F811
    port, token = server
    with browser.new_page() as page:
        page.goto(f"http://127.0.0.1:{port}/lab/tree/{start}?reset&token={token}")
        page.locator(f'.jp-RenderedMarkdown a[href$="{link}"]:visible').first.click()
        expect(page.get_by_role("heading", name=heading)).to_be_in_viewport(timeout=30_000)
