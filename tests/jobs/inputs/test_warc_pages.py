"""Which records of a web archive are pages, and what their text is."""

import gzip
import random
import tracemalloc
import zlib

import brotli
import pytest

from shardmill.jobs.inputs.archives import zstd
from tests.helpers import picture
from tests.jobs.inputs.web_archives import DATE, URL, http, page, record, response, rows_by_piece, wet, write

TEXT = "The mill turns all night, and the flour is ready by dawn."
PAGE = page(TEXT).encode()
PROSE = " ".join([TEXT] * 6)


@pytest.fixture
def read(tmp_path):
    """The row of one record, or the reason why it has none."""

    def run(one):
        [[row]] = rows_by_piece(write(tmp_path / "a.warc", [one]))
        return row if isinstance(row, dict) else row.reason

    return run


def chunked(body, size=50, line=b"%x\r\n"):
    parts = [body[start : start + size] for start in range(0, len(body), size)]
    return b"".join(line % len(part) + part + b"\r\n" for part in [*parts, b""])


def test_a_page_has_these_fields(read):
    one = response(page(TEXT, "<title>A\n mill</title>"), f"<{URL}>", warc={"WARC_Record_ID": "<urn:uuid:1>"})
    assert read(one) == {
        "text": TEXT,
        "url": URL,
        "date": DATE,
        "id": "<urn:uuid:1>",
        "title": "A mill",
        "truncated": False,
        "extraction": "main",
        "identified_language": None,
    }


@pytest.mark.parametrize("text", ["Title\nМеню\r\n  水車  \n", "<html><p>is shown</p>", '{"a": 1}', "x", "a\0\0\0b"])
def test_a_wet_text_is_taken_exactly(read, text):
    assert read(wet(text))["text"] == text


def test_a_wet_record_gives_the_crawlers_languages(read):
    assert read(wet("a", WARC_Identified_Content_Language="deu,eng"))["identified_language"] == "deu,eng"


NO_PAGES = [
    *((f"{kind} record", record(kind, http(PAGE))) for kind in ("warcinfo", "request", "metadata", "revisit")),
    ("continuation record", record("continuation", PAGE)),
    ("unknown record", record("of-the-future", PAGE)),
    ("crawler's own record", record("resource", b"log", "<metadata://gnu.org/wget.log>", Content_Type="text/plain")),
    ("crawler's own record", record("response", b"20240506\na. 1 IN A", "dns:example.org", Content_Type="text/dns")),
    ("robots.txt", response("User-agent: *", "http://example.org/robots.txt", Content_Type="text/plain")),
    ("redirect", response(PAGE, status=301)),
    *(("error status", response(PAGE, status=status)) for status in (404, 503)),
    *(("other status", response(PAGE, status=status)) for status in (202, 206, 304)),
    ("malformed HTTP", record("response", PAGE)),
    ("malformed HTTP", record("response", b"")),
    ("malformed HTTP", response(PAGE, Set_Cookie="a" * 300_000)),
    *(("image", response(picture(), Content_Type=kind)) for kind in ("image/jpeg", "text/html", "text/plain", None)),
    *(("PDF", response(b"%PDF-1.4\n1 0 obj", Content_Type=kind)) for kind in ("application/pdf", "text/html")),
    ("other content type", response("p { color: red }", Content_Type="text/css")),
    ("other content type", response('[{"id": 1}]')),
    ("other content type", response('<?xml version="1.0"?>\n<rss version="2.0"><title>News</title></rss>')),
    ("other content type", response(gzip.compress(PAGE))),
    ("other content type", response("f()", Content_Type=None, warc={"WARC_Identified_Payload_Type": "text/x-c"})),
    ("undecodable body", response(gzip.compress(PAGE)[:-8] + bytes(8), Content_Encoding="gzip")),
    ("undecodable body", response(b"5\r\n" + PAGE, Transfer_Encoding="chunked")),
    *(("no main text", response(html)) for html in ("", page(""), page("&nbsp;"), "<frameset></frameset>")),
    ("no main text", response(f"<div id=app></div><script>{PROSE}</script><div class=CookieBar hidden>{PROSE}</div>")),
    ("no main text", wet(" \n")),
    ("page too large", response("<p>a" * 250_001)),
    ("page too large", response("<p a=1 b=1 c=1 d=1 e=1>a" * 200_001)),
    ("page too large", response("<select>" + "<OPTION>a" * 30_001)),
    ("page nested too deeply", response("<div>a" * 100_000)),
    ("page nested too deeply", response("<ul><li>a" * 20_000)),
]


@pytest.mark.parametrize(("reason", "one"), NO_PAGES, ids=[reason for reason, _ in NO_PAGES])
def test_a_record_that_is_no_page_is_counted_by_its_reason(read, reason, one):
    assert read(one) == reason


THE_SAME_PAGE = {
    "chunked": response(chunked(PAGE), Transfer_Encoding="Chunked"),
    "chunk extensions": response(chunked(PAGE, line=b"%X ;a=1\r\n"), Transfer_Encoding="chunked"),
    "gzip in chunks": response(chunked(gzip.compress(PAGE)), Transfer_Encoding="chunked", Content_Encoding="gzip"),
    "gzip and a comment": response(gzip.compress(PAGE) + b"<!-- cached -->", Content_Encoding="x-gzip"),
    "deflate": response(zlib.compress(PAGE), Content_Encoding="deflate"),
    "raw deflate": response(zlib.compress(PAGE, wbits=-15), Content_Encoding="deflate"),
    "brotli": response(brotli.compress(PAGE), Content_Encoding="br"),
    "zstd": response(zstd.compress(PAGE), Content_Encoding="zstd"),
    "two codings": response(brotli.compress(gzip.compress(PAGE)), Content_Encoding="gzip, br"),
    "no coding": response(PAGE, Content_Encoding="UTF-8"),
    "renamed headers": response(PAGE, X_Crawler_Content_Encoding="br", X_Crawler_Transfer_Encoding="chunked"),
    **{
        f"decoded from {coding}": response(PAGE, Content_Encoding=coding, Transfer_Encoding="chunked")
        for coding in ("gzip", "br", "deflate", "zstd")
    },
    "100 Continue": record("response", b"HTTP/1.1 100 Continue\r\nA: b\r\n\r\n" + http(PAGE)),
    "bare LF": record("response", b"HTTP/2 200\ncontent-type: text/html\n\n" + PAGE),
    "a resource": record("resource", PAGE, Content_Type="text/html"),
    **{
        f"declared {kind}": response(PAGE, Content_Type=kind)
        for kind in (None, "", "TEXT/HTML;", "application/xhtml+xml", "text/plain", "application/octet-stream")
    },
    "a fragment without a type": response(f"<p>{TEXT}", Content_Type=None),
    "plain text": response(TEXT, Content_Type="text/plain"),
    "plain text without a type": response(TEXT, Content_Type=None),
    "about robots.txt": response(PAGE, "https://example.org/help/robots.txt"),
}


@pytest.mark.parametrize("name", THE_SAME_PAGE)
def test_a_page_is_the_same_however_it_was_sent(read, name):
    row = read(THE_SAME_PAGE[name])
    assert (row["text"], row["truncated"]) == (TEXT, False)


@pytest.mark.parametrize("coding", ["br", "deflate"])
def test_a_decoded_text_is_never_taken_for_a_stream_without_magic_bytes(read, coding):
    for first in range(33, 127):
        text = chr(first) + PROSE
        assert read(response(text, Content_Type="text/plain", Content_Encoding=coding))["text"] == text


def test_plain_text_keeps_its_spaces_and_angle_brackets(read):
    assert read(response("if a <b:\r\n    c = '<p>'", Content_Type="text/plain"))["text"] == "if a <b:\n    c = '<p>'"


LONG = " ".join(f"слово{number}" for number in random.Random(0).sample(range(10**6), 30_000))
CUTS = {
    "by the crawler's word": lambda body: response(body[:5001], warc={"WARC_Truncated": "length"}),
    "a first segment": lambda body: response(body[:5001], warc={"WARC_Segment_Number": 1}),
    "short of its length": lambda body: response(body[:5001], Content_Length=len(body)),
    "in a chunk": lambda body: response(chunked(body, 10**6)[:5001], Transfer_Encoding="chunked"),
    "in a chunk's size": lambda body: response(chunked(body, 5001)[:5011], Transfer_Encoding="chunked"),
    "in gzip": lambda body: response(gzip.compress(body)[:5001], Content_Encoding="gzip"),
    "in brotli": lambda body: response(brotli.compress(body, quality=1)[:90_000], Content_Encoding="br"),
}


@pytest.mark.parametrize("name", CUTS)
def test_a_truncated_payload_gives_its_beginning_and_says_so(read, name):
    row = read(CUTS[name](page(LONG).encode()))
    assert row["truncated"]
    assert len(row["text"]) > 1000
    assert LONG.startswith(row["text"])


@pytest.mark.parametrize(
    ("coding", "compress"),
    [("gzip", lambda data: zlib.compress(data, 1)), ("br", lambda data: brotli.compress(data, quality=1))],
)
def test_a_decompression_bomb_is_not_unpacked(read, monkeypatch, coding, compress):
    monkeypatch.setattr("shardmill.jobs.inputs.warc.http.MAX_BLOCK_BYTES", 1 << 20)
    bomb = response(compress(b"a" * (32 << 20)), Content_Encoding=coding)
    tracemalloc.start()
    reason = read(bomb)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert reason == "page too large"
    assert peak < 12 << 20


def test_a_record_over_the_limit_is_counted_by_what_it_is(read, monkeypatch):
    monkeypatch.setattr("shardmill.jobs.inputs.warc.records.MAX_BLOCK_BYTES", 200)
    assert read(response(page(PROSE))) == "page too large"
    assert read(response(picture(), Content_Type="image/jpeg")) == "image"


IN_THEIR_ENCODINGS = {
    "windows-1252": "Il était près de là, à côté de la forêt où l’élève rêve.",
    "iso-8859-2": "Zażółć gęślą jaźń, powiedział wczoraj mój przyjaciel.",
    "windows-1251": "Москва — столица России, город федерального значения.",
    "koi8-r": "Москва - столица России, город федерального значения.",
    "shift_jis": "東京は日本の首都であり、人口が最も多い都市です。",
    "euc-jp": "東京は日本の首都であり、人口が最も多い都市です。",
    "iso-2022-jp": "東京は日本の首都であり、人口が最も多い都市です。",
    "gb2312": "北京是中华人民共和国的首都，也是政治和文化中心。",
    "big5": "臺北市是一個人口很多的城市，也是文化的中心。",
    "euc-kr": "서울은 대한민국의 수도이자 최대 도시이다.",
    "tis-620": "กรุงเทพมหานครเป็นเมืองหลวงของประเทศไทย",
    "utf-8": "Grüße, 水車, 🙂 and \ufffd",
}


@pytest.mark.parametrize("encoding", IN_THEIR_ENCODINGS)
def test_a_charset_is_found_wherever_it_is_declared_and_also_if_it_is_not(read, encoding):
    text, meta = IN_THEIR_ENCODINGS[encoding], f'<meta http-equiv=Content-Type content="text/html; charset={encoding}">'
    declarations = [
        (f'; Charset="{encoding.upper()}"', ""),
        ("", meta),
        ("", f"<style>{' ' * 3000}</style><meta charset='{encoding}'>"),
        ("; charset=ISO-8859-1", meta),
        ("; charset=utf-8", meta),
        ("; charset=utf-8", "<meta charset=utf-16>"),
        ("; charset=nonsense", ""),
        ("", ""),
    ]
    for in_header, head in declarations:
        one = response(page(text, head).encode(encoding), Content_Type=f"text/html{in_header}")
        assert read(one)["text"] == text, (in_header, head)


@pytest.mark.parametrize(
    ("text", "encoding", "declared"),
    [
        (IN_THEIR_ENCODINGS["windows-1251"], "cp1251", "iso-8859-1"),
        ("Grüße", "utf-8", "windows-1251"),
        ("“It’s 5 €” ————", "cp1252", "iso-8859-1"),
        ("①髙橋", "cp932", "shift_jis"),
        ("똠방각하", "cp949", "euc-kr"),
        ("朱镕基 €", "gb18030", "gb2312"),
        ("Grüße", "utf-8-sig", "koi8-r"),
        ("Grüße 水", "utf-16", "utf-8"),
        ("Grüße 水", "utf-16-be", "utf-16be"),
        ("plain", "ascii", "utf-16"),
    ],
)
def test_a_wrong_or_narrow_declaration_gives_the_right_text(read, text, encoding, declared):
    assert read(response(page(text).encode(encoding), Content_Type=f"text/html; charset={declared}"))["text"] == text


def test_one_invalid_byte_costs_one_character(read):
    body = page("Grüße aus Köln #").encode().replace(b"#", b"\xa9")
    assert read(response(body, Content_Type="text/html; charset=utf-8"))["text"] == "Grüße aus Köln \ufffd"


@pytest.mark.parametrize(
    "body",
    [
        f"<nav><a href=/>Home</a><p>{PROSE}",
        f"<div role=main>News</div><p>{PROSE}</p>",
        f"<div class=gallery><p>{PROSE}</p></div>",
    ],
)
def test_prose_that_the_heuristic_drops_is_kept_without_the_boilerplate(read, body):
    row = read(response(f"<body class=cookies-unset><aside>Advert</aside><div id=CookieBar>Advert</div>{body}"))
    assert PROSE in row["text"]
    assert "Advert" not in row["text"]
    assert row["extraction"] == "whole"


def test_long_menus_and_footers_do_not_displace_a_short_main_text(read):
    links = "".join(f"<li><a href=/{number}>Section {number}</a>" for number in range(200))
    assert read(response(f"<ul>{links}</ul><p>{TEXT}</p><footer>{PROSE * 3}</footer>"))["text"] == TEXT


def test_code_and_mathematics_keep_their_form(read):
    html = "<pre><code>def f(x):\n    return x &lt; 2</code></pre><p>∫ f(x) d<i>x</i> ≤ π<img alt=logo>"
    assert read(response(html))["text"] == "def f(x):\n    return x < 2\n\n∫ f(x) dx ≤ π"


def test_unclosed_fonts_neither_multiply_nor_cost_the_page(read):
    html = "".join(f"<p><font color=#{number:06}>Line {number}" for number in range(1500))
    assert read(response(html))["text"].split("\n\n") == [f"Line {number}" for number in range(1500)]


KATEX = (
    '<span class="katex-mathml"><math><semantics><mi>x</mi><annotation encoding="application/x-tex">x &lt; 2'
    '</annotation></semantics></math></span><span aria-hidden="true">x2</span>'
)
WITHIN_PROSE = {
    "孕妇<b>不</b>可以": "孕妇不可以",
    "<i>a</i> ≠ <i>b</i>, <b>10</b>&ndash;<b>20</b>, <b>&#8722;</b>5": "a ≠ b, 10–20, −5",
    "an <i>\uf101</i>icon, an <i>&#xf101;</i>icon": "an icon, an icon",
    "born on <TIME datetime=1990>3 May</TIME> in Rome": "born on 3 May in Rome",
    "2<sup>10</sup>, x<sup><i>n</i>+1</sup>, 101<sub>2</sub>": "2^10, x^(n+1), 101_2",
    "1<sup>st</sup> H<sub>2</sub>O<sup>[3]</sup>, A<sup>®</sup>": "1st H2O[3], A®",
    '<script type="math/tex">a<b</script>': "$a<b$",
    '<span style="display: none;"><math alttext="E=mc^{2}"><mi>E</mi></math></span>': "$E=mc^{2}$",
    KATEX: "$x < 2$",
    "<math><mfrac><mn>1</mn> <mrow><mi>n</mi><mo>+</mo><msup><mn>2</mn><mn>10</mn></msup></mrow></mfrac></math>": (
        "1/(n+2^10)"
    ),
    "<math><msqrt><mn>2</mn><mi>x</mi></msqrt><mo>≠</mo><mn>0</mn></math>": "√(2x)≠0",
    'after <script src="a.js"/>a script': "after a script",
}


@pytest.mark.parametrize("markup", WITHIN_PROSE, ids=range(len(WITHIN_PROSE)))
def test_markup_does_not_change_what_a_sentence_says(read, markup):
    row = read(response(f"<html><main><p>{PROSE}</p><p>So {markup} here.</p></main></html>"))
    assert (row["text"], row["extraction"]) == (f"{PROSE}\n\nSo {WITHIN_PROSE[markup]} here.", "main")


def test_no_character_is_lost_for_standing_alone(read):
    characters = [each for each in map(chr, range(0xA1, 0x11000, 13)) if each.isprintable()]
    paragraph = "".join(f"<b>{each}</b>" for each in characters)
    row = read(response(f"<html><title>水</title><p>{PROSE * 9}{paragraph}</p></html>"))
    assert (row["text"], row["title"]) == (PROSE * 9 + "".join(characters), "水")


@pytest.mark.parametrize("depth", range(6))
def test_lists_and_figures_stay_at_any_depth_and_menus_go(read, depth):
    menu = "<ul>" + "<li><a href=/>Home</a></li>" * 3 + "</ul>"
    figure = "<figure><pre>print(1)</pre><figcaption>A picture</figcaption></figure>"
    body = f"{'<div>' * depth}{menu}<p>{PROSE}</p><ul><li>2 eggs</li><li>flour</li></ul>{figure}"
    assert read(response(f"<html>{body}</html>"))["text"] == f"{PROSE}\n\n  • 2 eggs\n  • flour\nprint(1)"


def test_stray_bytes_and_a_commented_declaration_do_not_decide_the_charset(read):
    strays = b"<html><!-- \xa9 M\xfcller --><p>" + "It’s fine.".encode()
    assert read(response(strays, Content_Type="text/html; charset=utf-8"))["text"] == "It’s fine."
    commented = '<html><!-- <meta charset="koi8-r"> --><meta charset="windows-1251"><p>Привет, мир!'
    assert read(response(commented.encode("cp1251"), Content_Type="text/html"))["text"] == "Привет, мир!"


@pytest.mark.parametrize(
    "text", [f"2024\n{TEXT}\n", "1\n2\n3\n4\n", "\n12\nab", "1\n00:00:01,000 --> 00:00:02,000\nHi\n"]
)
def test_a_joined_body_whose_first_line_is_a_number_is_not_taken_for_chunks(read, text):
    row = read(response(text, Content_Type="text/plain", Transfer_Encoding="chunked"))
    assert (row["text"], row["truncated"]) == (text, False)
