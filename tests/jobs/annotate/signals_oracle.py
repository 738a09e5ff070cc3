"""The signals in plain Python, with regular expressions, sets and counters. It shares no code with the product."""

import functools
import re
import string
import unicodedata
from collections import Counter
from itertools import groupby

MARKS = ",:;!?()[]{}<>_#*&¡¿·…،؛؟٪۔।、。！，：；？～"
QUOTES = "'\"`,«´»‘’‚“”„\u2329\u232a⟦⟧〔〕（）〈〉《》「」『』【】"
TERMINALS = ".?!。？！．؟۔।॥։።။"  # those that the tests' texts have
ABBREVIATIONS = {f"{letter}." for letter in string.ascii_lowercase} | {"e.g.", "i.e.", "Mr.", "Dr.", "Inc.", "p.m."}
UNITS = "nm|mm|cm|dm|m|km|in|ft|yd|ha|mg|g|kg|t|oz|lb|mph|K|M|G|T|kb|KB|mb|MB|gb|GB|tb|TB|am|pm"
STOP_WORDS = {"the", "be", "to", "of", "and", "that", "have", "with"}
POLICIES = ["terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies"]
BLOCKS = [(0, 0x980), (0xE00, 0xE80), (0x1E00, 0x3100), (0x4E00, 0xD7A4), (0xFF00, 0x10000), (0x1D400, 0x1F700)]
ALPHABET = [chr(code) for start, stop in [*BLOCKS, (0x13A0, 0x1400)] for code in range(start, stop)]


@functools.cache
def patterns():
    def of(*categories, least="\0"):
        codes = [ord(c) for c in ALPHABET if unicodedata.category(c) in categories and c >= least]
        runs = (list(run) for _, run in groupby(enumerate(codes), lambda pair: pair[1] - pair[0]))
        return "".join(f"{chr(run[0][1])}-{chr(run[-1][1])}" for run in runs)

    uncased = of("Lo") + of("Lm", "Mn", "Mc", least="\u0590")
    lower, upper, icons, money = f"a-z{of('Ll')}{uncased}", f"A-Z{of('Lu')}{uncased}", of("So"), of("Sc")
    alpha, marks, quotes = lower + upper, re.escape(MARKS + QUOTES), re.escape(QUOTES)
    prefix = rf"[{marks}{icons}{money}§%=–—]|\+(?![0-9])|\.\.+"
    suffix = (
        rf"(?:[{marks}{icons}–—]|\.\.+|(?<=[0-9])(?:[{money}%+]|{UNITS})|(?<=.)(?:['’](?:[sSdm]|ll|re|ve)|n['’]t)"
        rf"|(?<=[{marks}{lower}0-9%²+|-])\.|(?<=[{upper}]{{2}})\.)$"
    )
    infix = (
        rf"\.\.+|[…{icons}]|(?<=[0-9])[-+*^](?=[0-9-])|(?<=[{lower}{quotes}])\.(?=[{upper}{quotes}])"
        rf"|(?<=[{alpha}]),(?=[{alpha}])|(?<=[{alpha}0-9])(?:-{{1,3}}|—{{1,3}}|[–~:<>=/])(?=[{alpha}])"
    )
    url = rf"(?:.*(?:@|://))?(?:[{alpha}0-9][{alpha}0-9_-]*\.)+[{lower}]{{2,}}(?::[0-9]+)?(?:[/?#].*)?"
    return [re.compile(each) for each in (prefix, suffix, infix, url)]


@functools.cache
def words_of_chunk(chunk):
    prefix, suffix, infix, url = patterns()
    before, after = [], []
    while found := prefix.match(chunk):
        before.append(found[0])
        chunk = chunk[found.end() :]
    while chunk not in ABBREVIATIONS and (found := suffix.search(chunk)):
        after.insert(0, found[0])
        chunk = chunk[: found.start()]
    cuts = [] if url.fullmatch(chunk) else [at for found in infix.finditer(chunk, 1) for at in found.span()]
    return before + [chunk[a:b] for a, b in zip([0, *cuts], [*cuts, len(chunk)], strict=True) if a < b] + after


def words_of(text):
    return [word for chunk in text.split() for word in words_of_chunk(chunk)]


def sentences_in(line):
    count, has_ended, at = 1, False, 0
    for word in words_of(line):
        start = line.index(word, at)
        is_cited = start > 0 and re.match(r"\[[0-9]*]", line[start - 1 :])
        is_punctuation = all(unicodedata.category(c).startswith("P") for c in word)
        if has_ended and (line[at:start] not in ("", " ") or not (is_punctuation or is_cited)):
            count, has_ended = count + 1, False
        at = start + len(word)
        cited = [found.end() for found in re.finditer(rf"[{TERMINALS}](?=\[[0-9]*])", line)] if "[" in word else []
        has_ended |= word in set(TERMINALS) or any(start < end < at for end in cited)
    return count


def duplicates(items):
    """The items that equal an earlier one."""
    return list((Counter(items) - Counter(set(items))).elements())


def in_duplicate_ngrams(words, n):
    seen, at, length = set(), 0, 0
    while len(gram := tuple(words[at : at + n])) == n:
        if gram in seen:
            length, at = length + sum(map(len, gram)), at + n
        else:
            seen.add(gram)
            at += 1
    return length


def in_top_ngram(words, n):
    grams = Counter(" ".join(words[at : at + n]) for at in range(len(words) - n + 1))
    return sum(len(gram) * count for gram, count in grams.most_common(1))


def ratio(count, total):
    return count / total if total else 0.0


def share(items, holds):
    return ratio(sum(bool(holds(item)) for item in items), len(items))


def is_content(character):
    category = unicodedata.category(character)
    return not (category.startswith("P") or category == "Cc" or character in string.punctuation)


def statistics(original):
    text, lines = original.replace("\r\n", "\n"), [line.strip() for line in original.splitlines()]
    words = words_of(text)
    content = [word for word in words if any(map(is_content, word))]
    paragraphs, pieces = re.split("\n\n+", text.strip()), re.split("\n+", text) if text else []
    visible = [line for line in text.split("\n") if line.strip()]
    judged = [line for line in lines if len(line.split()) >= 3 and max(map(len, line.split())) <= 1000]
    without_javascript = [line for line in judged if "javascript" not in line.lower()]
    kept = [line for line in without_javascript if not any(policy in line.lower() for policy in POLICIES)]
    return {
        "gopher_word_count": len(content),
        "gopher_mean_word_length": ratio(len("".join(content)), len(content)),
        "gopher_hash_ratio": ratio(text.count("#"), len(words)),
        "gopher_ellipsis_ratio": ratio(len(re.findall(r"\.\.\.|…", text)), len(words)),
        "gopher_bullet_line_frac": share(lines, lambda line: line.startswith(("-", "•"))),
        "gopher_ellipsis_line_frac": share(lines, lambda line: line.endswith(("...", "…"))),
        "gopher_alpha_word_frac": share(words, lambda word: any(map(str.isalpha, word))),
        "gopher_stop_word_count": len(STOP_WORDS & set(words)),
        "gopher_dup_paragraph_frac": ratio(len(duplicates(paragraphs)), len(paragraphs)),
        "gopher_dup_paragraph_char_frac": ratio(len("".join(duplicates(paragraphs))), len(text)),
        "gopher_dup_line_frac": ratio(len(duplicates(pieces)), len(pieces)),
        "gopher_dup_line_char_frac": ratio(len("".join(duplicates(pieces))), len(text)),
        **{f"gopher_top_{n}gram_char_frac": ratio(in_top_ngram(words, n), len(text)) for n in (2, 3, 4)},
        **{f"gopher_dup_{n}gram_char_frac": ratio(in_duplicate_ngrams(words, n), len(text)) for n in range(5, 11)},
        "c4_has_lorem_ipsum": any("lorem ipsum" in line.lower() for line in judged),
        "c4_has_curly_bracket": any("{" in line for line in without_javascript),
        "c4_sentence_count": sum(map(sentences_in, kept)),
        "fineweb_punct_line_frac": share(visible, lambda line: line[-1] in TERMINALS),
        "fineweb_short_line_frac": share(visible, lambda line: len(line) <= 30),
        "fineweb_dup_line_char_frac": ratio(len("".join(duplicates(visible))), len(text.replace("\n", ""))),
        "fineweb_newline_ratio": ratio(text.count("\n"), len(words)),
    }
