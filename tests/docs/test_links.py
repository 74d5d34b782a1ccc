import re

from tests.docs.pages import PAGES, ROOT, anchors, code_spans, each_page, links


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    assert [link for link in links(page) if not leads_somewhere(page, link)] == []


@each_page
def test_the_paths_that_it_names_exist(page):
    paths = re.compile(r"(benchmarks|csrc|docs|examples|src|tests|tools|vendor)/[\w./-]*")
    assert [span for span in code_spans(page) if paths.fullmatch(span) and not (ROOT / span).exists()] == []


def test_the_pages_that_the_source_names_exist():
    named = {
        name for path in ROOT.glob("src/**/*.py") for name in re.findall(r"docs/\S+\.md", path.read_text())
    }
    assert named
    assert {ROOT / name for name in named} <= set(PAGES)


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert set(others) <= {ROOT / link for link in links(readme)}
