"""The main text of an HTML page, by resiliparse, within bounds of time and memory.

resiliparse tells the main text by the names, classes and links of elements. On some pages that drops nearly all: an
unclosed `<nav>`, for one, holds the whole article. So where it keeps under a quarter of the text that is neither a link
nor plainly boilerplate, the whole page is taken, without that boilerplate. `markup.py` prevents its smaller losses.

A page that stalls a worker or fills its memory would end the job, and no option could skip it. Hence the limits.
"""

import re
from collections import Counter
from typing import Any, NamedTuple

from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.html import HTMLTree

from shardmill.jobs.inputs.warc.http import TOO_LARGE, NotAPage
from shardmill.jobs.inputs.warc.markup import PADDING, deepen_lists, with_its_meaning_kept

_MAX_TAGS, _MAX_ATTRIBUTES = 250_000, 1_000_000  # counted by `<` and `=`. Together they take about 500 MB
_MAX_OPTIONS = 30_000  # the parser's time grows with their square
_MAX_DEPTH = 512  # browsers' limit too. The heuristic's time grows with the depth times the size
_TOO_DEEP = ">".join("*" * _MAX_DEPTH)
_FEW_TAGS = 1000  # too few to be slow, however they nest
_MAX_REOPENED = 1_000_000
_FORMATTING = r"<(/?)(b|big|code|em|font|i|s|small|strike|strong|tt|u)"
_FORMATTING_NAME = re.compile(_FORMATTING + r"[\s>]", re.IGNORECASE)
_FORMATTING_TAG = re.compile(_FORMATTING + r"(\s[^<>]*)?>", re.IGNORECASE)
_LEAST_PROSE = 200  # characters; less may well be a copyright line
_BOILERPLATE = [
    *("nav:not(:has(p))", "aside", "footer", "dialog", "#footer", ".footer", "#sidebar", ".sidebar"),
    *(f"[role={role}]" for role in ("navigation", "banner", "complementary", "contentinfo", "dialog")),
    *("[hidden]", "[aria-hidden=true]", "[style*='display:none']", "[style*='display: none']"),
    *(f"body [{attribute}*={word} i]" for attribute in ("id", "class") for word in ("cookie", "consent")),
]


class Page(NamedTuple):
    text: str
    title: str | None
    extraction: str | None  # "main" or "whole"; None if the text was not HTML


def extract(html: str) -> Page:
    """A page's text and title. Raises `NotAPage` for one beyond the limits."""
    tree = _parse(html)
    if tree.body is None or not tree.body.text:  # a frameset has no body
        return Page("", None, "main")
    deepen_lists(tree)
    text, extraction = extract_plain_text(tree, main_content=True, alt_texts=False), "main"
    if _has_more_prose_than(max(4 * len(text), _LEAST_PROSE), tree):
        text, extraction = extract_plain_text(tree, alt_texts=False, skip_elements=_BOILERPLATE), "whole"
    return Page(text.replace(PADDING, ""), (tree.title or "").replace(PADDING, "") or None, extraction)


def _parse(html: str) -> Any:
    if (tags := html.count("<")) <= _FEW_TAGS:
        return HTMLTree.parse(with_its_meaning_kept(html))
    has_too_many_options = tags > _MAX_OPTIONS and html.lower().count("<option") > _MAX_OPTIONS
    if tags > _MAX_TAGS or has_too_many_options or (len(html) > _MAX_ATTRIBUTES and html.count("=") > _MAX_ATTRIBUTES):
        raise NotAPage(TOO_LARGE)
    # The parser opens each unclosed <font> or <b> again in every later paragraph. They hold no text, so they can go.
    if _unclosed_formatting(html) > min(100, _MAX_REOPENED // tags):
        html = _FORMATTING_TAG.sub("", html)
    tree = HTMLTree.parse(with_its_meaning_kept(html))
    if tree.body is not None and tree.body.query_selector(_TOO_DEEP) is not None:
        raise NotAPage("page nested too deeply")
    return tree


def _unclosed_formatting(html: str) -> int:
    balance: Counter[str] = Counter()
    for (slash, name), count in Counter(_FORMATTING_NAME.findall(html)).items():
        balance[name.lower()] += -count if slash else count
    return (+balance).total()


def _has_more_prose_than(characters: int, tree: Any) -> bool:
    """Whether a page has more than so much text outside links and boilerplate. A quick bound mostly says no."""
    in_scripts = sum(len(element.text) for element in tree.body.query_selector_all("script, style"))
    if len(tree.body.text) - in_scripts <= characters:
        return False
    prose = extract_plain_text(
        tree, preserve_formatting=False, alt_texts=False, skip_elements=[*_BOILERPLATE, "a[href]"]
    )
    return len(prose) > characters
