"""The docs agree with the code, and with each other."""

import functools
import inspect
import re
from pathlib import Path

import pytest

import brain_core

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
REFERENCE = (ROOT / "docs" / "api.md").read_text()


def test_the_reference_lists_every_public_name():
    assert [name for name in brain_core.__all__ if not re.search(rf"`{name}\b", REFERENCE)] == []


def signature_of(path):
    signature = inspect.signature(functools.reduce(getattr, path.split("."), brain_core))
    bare = [each.replace(annotation=each.empty) for name, each in signature.parameters.items() if name != "self"]
    return str(inspect.Signature(bare))


def test_the_reference_gives_the_real_signatures():
    calls = re.findall(r"`((\w+)[\w.]*)(\(.*?\))`", REFERENCE)
    documented = {path: arguments for path, name, arguments in calls if name in brain_core.__all__}
    assert "Brain.fit" in documented
    assert documented == {path: signature_of(path) for path in documented}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def exists(link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not (anchor and target.is_file()):
            return target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        return anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text())
    assert [link for link in links if not exists(link)] == []
