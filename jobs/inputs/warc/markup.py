"""Edits to a page's markup, so that extracting its main text does not change what it says.

Left alone, resiliparse would drop the 不 of `<b>不</b>可以`, the date in a sentence, code and tables in a `<figure>`,
formulas, and any list near the top of the tree. And it would write 2¹⁰ as 210.
"""

import html
import re
from typing import Any

PADDING = "\ufdd0"  # a noncharacter, which the caller removes from the text
_FLAGS = re.IGNORECASE | re.DOTALL | re.ASCII
# resiliparse takes a text node of three bytes for an icon. Real icons lie in the private use area.
_LONE_CHARACTER = re.compile(r">\s*+([\u0800-\uffff]|&#?\w{2,32};?)(?=\s*+<)", re.ASCII)
_PRIVATE_USE = range(0xE000, 0xF900)
_KEPT_AS = {"figure": "div", "time": "span"}
_TO_KEEP = re.compile(r"<(/?)(figure|time)(?=[\s>])", _FLAGS)
_EMPTY_SCRIPT = re.compile(r"""<script\b[^<>]*["'\s]/>""", _FLAGS)  # of XHTML. To HTML, the whole page lies in it
_RAISED_OR_LOWERED = re.compile(r"<(sup|sub)\b[^<>]*>((?:[^<]|</?(?:i|em|var)>){1,60})</\1>", _FLAGS)
_TAG = re.compile(r"<[^<>]*>")
_ONE_TERM = re.compile(r"[-+−]?(\d+|.)")
_FORMULA = re.compile(r"(<span\b[^<>]*>\s*)?<math\b((?:(?!</?math\b).)*+)</math>", _FLAGS)
_TEX_IN_MATHML = re.compile(r'<annotation\b(?=[^<>]*x-tex)[^<>]*+>([^<]+)|\balttext="([^"]+)', _FLAGS)
_SYMBOL = r"\s*+<(?:mi|mn|mo|mtext)\b[^<>]*>([^<]*+)</\w+>"
_SIGNS = {"mrow": "", "msqrt": "", "mfrac": "/", "msup": "^", "msub": "_", "msubsup": "_^"}  # between the children
_INNERMOST = re.compile(rf"<({'|'.join(_SIGNS)})\b[^<>]*>((?:{_SYMBOL})++)\s*+</\1>", re.ASCII)
_MOST_LEVELS = 16
_MATHJAX = re.compile(r"<script\b(?=[^<>]*math/tex)[^<>]*+>((?:(?!</?script\b).)*+)</script>", _FLAGS)
_LIST_DEPTH = 4  # below which resiliparse takes any list for a menu
_SHALLOW_LISTS = ", ".join(f"body > {'* > ' * depth}ul" for depth in range(_LIST_DEPTH))


def with_its_meaning_kept(page: str) -> str:
    """HTML in which all that resiliparse would drop or garble within the prose is plain text."""
    page = _EMPTY_SCRIPT.sub("", page)
    page = _MATHJAX.sub(lambda found: f"${html.escape(found[1].strip())}$", page)
    page = _FORMULA.sub(_as_text, page) if "<math" in page else page
    page = _TO_KEEP.sub(lambda found: f"<{found[1]}{_KEPT_AS[found[2].lower()]}", page)
    page = _RAISED_OR_LOWERED.sub(_with_a_sign, page)
    return _LONE_CHARACTER.sub(_padded, page)


def deepen_lists(tree: Any) -> None:
    """Wrap each list near the top of a parsed page, so that its share of links decides whether it is a menu."""
    for element in list(tree.document.query_selector_all(_SHALLOW_LISTS)):
        for _ in range(_LIST_DEPTH):
            wrapper = tree.create_element("div")
            element.parent.replace_child(wrapper, element)
            wrapper.append_child(element)


def _as_text(formula: re.Match[str]) -> str:
    """MathML as its TeX source, or else on one line. Wikipedia and KaTeX have it in a `<span>` that they hide."""
    opening, mathml = "<span>" if formula[1] else "", f"<math{formula[2]}</math>"
    if tex := _TEX_IN_MATHML.search(mathml):
        return f"{opening}${html.escape(html.unescape(tex[1] or tex[2]).strip())}$"
    for _ in range(_MOST_LEVELS):
        mathml, count = _INNERMOST.subn(_on_one_line, mathml)
        if not count:
            break
    return opening + mathml


def _on_one_line(element: re.Match[str]) -> str:
    """A fraction, a power or the like whose children are all symbols, as one symbol."""
    signs, children = _SIGNS[element[1]], [text.strip() for text in re.findall(_SYMBOL, element[2])]
    if not signs:
        return f"<mi>{'√' + _grouped(''.join(children)) if element[1] == 'msqrt' else ''.join(children)}</mi>"
    return f"<mi>{''.join(sign + _grouped(text) for sign, text in zip(['', *signs], children, strict=False))}</mi>"


def _grouped(text: str) -> str:
    return text if _ONE_TERM.fullmatch(html.unescape(text)) else f"({text})"


def _with_a_sign(script: re.Match[str]) -> str:
    """`2^10` and `x^(n+1)`, but `1st`, `H2O` and `word[1]`."""
    text, is_raised = html.unescape(_TAG.sub("", script[2])).strip(), script[1].lower() == "sup"
    is_plain = not any(map(str.isalnum, text)) or (text.isalpha() and len(text) > 1) or text.startswith(("[", "("))
    if is_plain or not (is_raised or script.string[script.start() - 1].isdigit()):
        return script[0]
    return ("^" if is_raised else "_") + _grouped(html.escape(text))


def _padded(node: re.Match[str]) -> str:
    character = html.unescape(node[1])
    is_at_risk = len(character) == 1 and len(character.encode(errors="replace")) == 3 and not character.isspace()
    return node[0] + PADDING if is_at_risk and ord(character) not in _PRIVATE_USE else node[0]
