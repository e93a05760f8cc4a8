"""The manual names only what exists."""

import re
from functools import cache
from pathlib import Path

import pytest
import typer.main

from benchmarks import pages
from benchmarks.result_files import RESULTS, table
from saliq.cli import app

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "src/saliq"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]
CODE_BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def text_of(page):
    return page.read_text("utf-8")


def prose_of(page):
    return CODE_BLOCK.sub("", text_of(page))


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@cache
def options_by_command():
    commands = typer.main.get_command(app).commands
    return {
        name: {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        for name, command in commands.items()
    }


@each_page
def test_links_lead_somewhere(page):
    links = re.findall(r'(?:\]\(|src=")([^)"\s]+)', prose_of(page))
    assert [link for link in links if "://" not in link and not leads_somewhere(page, link)] == []


@each_page
def test_named_python_files_exist(page):
    names = re.findall(r"(?<![\w/])\w+(?:/\w+)+\.py\b", text_of(page))
    assert [
        name for name in names if not (ROOT / name).exists() and not (PACKAGE / name).exists()
    ] == []


@each_page
def test_commands_have_the_options_that_they_are_shown_with(page):
    options = options_by_command()
    shown = re.findall(rf"\bsaliq ({'|'.join(options)})\b([^`#&\n]*)", text_of(page))
    used = {(name, flag) for name, rest in shown for flag in re.findall(r"--[a-z][\w-]*", rest)}
    assert {(name, flag) for name, flag in used if flag not in {"--help", *options[name]}} == set()


def test_every_option_is_in_the_manual():
    mentioned = set(re.findall(r"--[a-z][\w-]*", "".join(map(text_of, MANUAL))))
    flags = set().union(*options_by_command().values())
    assert {flag for flag in flags if flag.startswith("--")} - mentioned == set()


def test_the_readme_lists_every_page():
    table = text_of(ROOT / "README.md").partition("## Documentation")[2]
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in table] == []


def test_the_architecture_has_every_folder_and_only_real_classes():
    page = text_of(ROOT / "docs/architecture.md")
    folders = [file.parent.name for file in PACKAGE.glob("*/__init__.py")]
    assert [name for name in folders if f"`{name}/`" not in page] == []
    source = "".join(text_of(file) for file in PACKAGE.rglob("*.py"))
    defined = set(re.findall(r"^(?:class )?([A-Z]\w+)\b", source, re.MULTILINE))
    assert set(re.findall(r"`([A-Z][a-z]\w+|KV\w+)[`.(]", page)) - defined == set()


def test_the_figures_are_those_of_the_result_files():
    stale = [path.name for path, text in pages.files().items() if text_of(path) != text]
    assert stale == [], "Run `python -m benchmarks.pages`."


def test_the_table_of_schemes_has_the_measured_ratios():
    ours = [row for row in table("error-schemes").rows if row[1] == "saliq"]
    measured = {row[0].split(",")[0]: round(row[2] / ours[0][2], 1) for row in ours[1:]}
    padded = [row for row in table("error-block-schemes").rows if row[1] == "saliq"]
    measured |= {row[0]: round(row[2] / ours[0][2], 1) for row in padded}
    rows = [line.split("|") for line in text_of(ROOT / "docs/schemes.md").splitlines()]
    stated = {
        name[0]: row[4].strip()
        for row in rows
        if len(row) == 9 and row[4].strip() and (name := re.search("`.+?`", row[2]))
    }
    assert stated == {name: str(ratio) for name, ratio in measured.items()}


def test_every_result_file_is_shown():
    page = text_of(pages.PAGE)
    assert [file.name for file in RESULTS.iterdir() if f"results/{file.name})" not in page] == []


def test_nothing_installs_saliq_from_an_index():
    command = re.compile(r"pip install (?:-\S+ )*['\"]?saliq\b")
    files = [*PAGES, *(ROOT / "src").rglob("*.py")]
    assert [file.name for file in files if command.search(text_of(file))] == []
