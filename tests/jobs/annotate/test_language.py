"""`annotate --language`, with py3langid's own loop as the oracle. The sample texts are model-written."""

import random
import unicodedata

import numpy as np
import pytest
from py3langid.langid import MODEL_FILE, LanguageIdentifier

import shardmill
from shardmill import DataError
from shardmill.base.errors import MachineError
from shardmill.formats.dataset import Dataset
from shardmill.jobs.annotate.language.identifier import RELATIVES, identifier_for, installed_model
from shardmill.loaders import Records, SftExamples, TokenDocuments
from tests.helpers import HERE, hard_text, save_tokenizer, train_bpe, write_rows

PROSE = {
    "en": "The old mill stands by the river, and the farmers bring their wheat there when the harvest is over.",
    "de": "Die alte Mühle steht am Fluss, und die Bauern bringen ihren Weizen dorthin, wenn die Ernte vorbei ist.",
    "fr": "Le vieux moulin se trouve au bord de la rivière, et les paysans y apportent leur blé après la récolte.",
    "ru": "Старая мельница стоит у реки, и крестьяне привозят туда свою пшеницу, когда заканчивается уборка.",
    "ja": "古い水車小屋は川のほとりにあり、収穫が終わると農家の人たちはそこへ小麦を運んできます。",
    "vi": "Cối xay cũ nằm bên bờ sông, và những người nông dân mang lúa mì đến đó khi mùa gặt kết thúc.",
    "id": "Kincir tua itu berdiri di tepi sungai, dan para petani membawa gandum mereka ke sana setelah panen.",
    "hr": "Stari mlin stoji uz rijeku, a seljaci tamo donose svoju pšenicu kada žetva završi tijekom kolovoza.",
}
CODE = "static int f(struct dev *d, u32 n)\n{\n\tif (!d->ops[n & 0xff])\n\t\treturn -EINVAL;\n\td->cnt += n << 2;\n}\n"


@pytest.fixture(scope="module")
def identify():
    def run(*texts):
        languages, scores = identifier_for(installed_model()).identify(list(texts))
        return list(zip(languages, scores.tolist(), strict=True))

    return run


@pytest.fixture(scope="module")
def library():
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def repeated(language, size):
    return (PROSE[language] + "\n") * round(size / len(PROSE[language].encode()))


def group_of(language):
    return next((group for group in RELATIVES if language in group), (language,))


def score_by_the_library(library, windows):
    """Each language's mean probability, and the highest sum of those within a group of relatives."""
    ranked = [dict(library.rank(window)) for window in windows]
    means = {language: np.mean([each[language] for each in ranked]) for language in library.labels if language != "zxx"}
    return means, max(sum(means[each] for each in group_of(language)) for language in means)


def test_a_text_of_one_window_gets_the_probability_that_the_library_gives(identify, library):
    rng, sentences = random.Random(0), list(PROSE.values())
    texts = [
        " ".join(f"a {rng.choice(sentences)[rng.randrange(40) :]}"[: rng.randint(2, 85)].split()) for _ in range(150)
    ]
    texts += ["la la la la la la la la la la la la casa", " ".join(CODE.split())]
    for text, (language, score) in zip(texts, identify(*texts), strict=True):
        means, wanted = score_by_the_library(library, [text])
        assert score == pytest.approx(wanted if wanted >= 0.0995 else 0, abs=0.001), text
        assert language == (max(group_of(language), key=means.get) if score else "und"), text


def test_a_longer_text_gets_the_mean_of_its_windows(identify, library):
    windows = [(part * 3)[:255] + "." for part in (PROSE["en"], PROSE["id"], " ".join(CODE.split()), PROSE["en"])]
    [(language, score)] = identify("".join(windows))
    assert (language, score) == ("en", pytest.approx(score_by_the_library(library, windows)[1], abs=0.001))


@pytest.mark.parametrize("language", PROSE)
def test_prose_scores_high_also_in_capitals_decomposed_or_indented(identify, language):
    text = repeated(language, 700)
    forms = text, text.upper(), unicodedata.normalize("NFD", text), text.replace("\n", "\r\n" + "\t " * 150)
    for found, score in identify(*forms):
        assert found in group_of(language)
        assert score > 0.85


@pytest.mark.parametrize("language", ["en", "fr", "ru"])
def test_a_passage_in_capitals_counts_as_its_language(identify, language):
    in_capitals = repeated(language, 1500).upper()
    for found, score in identify(repeated(language, 300) + in_capitals, f"{in_capitals} www.site.example"):
        assert found == language
        assert score > 0.85


@pytest.mark.parametrize(
    "signs", ["١٢٣ ٤٥٦ ", "۱۴۰۲ ", "१२३ ४५६ ", "１２３４５", "。、「」！？", "—", "€ £ § © ", "┌──┐", "\ufffd"]
)
def test_the_digits_and_marks_of_any_script_are_no_language(identify, signs):
    assert identify(signs * 40, signs * 40 + "x") == [("und", 0)] * 2


@pytest.mark.parametrize("size", [2000, 20_000, 2_000_000])
@pytest.mark.parametrize("share", [0.5, 0.75, 0.9])
def test_a_mixed_text_scores_the_share_of_its_main_language_wherever_that_stands(identify, size, share):
    main, other = repeated("de", share * size), repeated("en", (1 - share) * size)
    for language, score in identify(other + main, main + other):
        assert score == pytest.approx(share, abs=0.1)
        assert language == "de" or share == 0.5


@pytest.mark.parametrize(
    "text",
    ["", " \n\t", "ok", "-" * 900, "12 345 6.78 " * 99, "🙂" * 99, r"$\frac{x^2}{3}$ " * 99, "ᏣᎳᎩ ᎦᏬᏂᎯᏍᏗ ᎠᏂᏴᏫᏯ " * 30],
    ids=lambda text: ascii(text[:6]),
)
def test_a_text_in_no_known_language_is_undetermined(identify, text):
    assert identify(text) == [("und", 0)]


@pytest.mark.parametrize("text", [CODE, CODE * 300, "Hello world", "It is 42."], ids=len)
def test_code_and_a_few_words_stay_below_the_usual_threshold(identify, text):
    assert identify(text)[0][1] < 0.65


def test_a_text_gets_the_same_values_in_any_batch(identify):
    rng = random.Random(1)
    texts = [hard_text(rng, rng.choice([3, 99, 3000])) + rng.choice(["", *PROSE.values()]) for _ in range(60)]
    assert identify(*texts) == [identify(text)[0] for text in texts]


def test_the_command_stores_both_values_counts_them_and_extends_them(tokenize, identify):
    texts = [PROSE["de"], PROSE["en"], "12345", PROSE["de"] * 9]
    path = tokenize(texts).path
    summary = shardmill.annotate(path, language=True, **HERE)
    assert summary.findings["languages"] == {"de": 2, "en": 1, "und": 1}
    assert "de 2 (50.0%), en 1 (25.0%)" in str(summary)
    assert shardmill.annotate(path, language=True, **HERE).status == "unchanged"

    tokenize([PROSE["ja"]], append=True)
    assert shardmill.annotate(path, language=True, **HERE).findings["languages"] == {"ja": 1}
    columns = [TokenDocuments(path).attribute(name).tolist() for name in ("language", "language_score")]
    assert list(zip(*columns, strict=True)) == identify(*texts, PROSE["ja"])


def test_a_record_without_text_is_null_and_no_language(tmp_path):
    source = write_rows(tmp_path / "a.jsonl", [{"text": PROSE["fr"]}, {"title": "x"}])
    path = shardmill.records(source, out=tmp_path / "out", **HERE).path
    assert shardmill.annotate(path, language=True, **HERE).findings["languages"] == {"fr": 1}
    assert Records(path).attribute("language").tolist() == ["fr", None]


def test_an_english_system_prompt_does_not_decide_the_language_of_an_example(tmp_path):
    template = (
        f"<|im_start|>system\n{repeated('en', 900)}<|im_end|>"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    tokenizer = save_tokenizer(train_bpe(), tmp_path / "chat", chat_template=template, eos_token="<|im_end|>")
    turns = [{"role": "user", "content": "Où?"}, {"role": "assistant", "content": PROSE["fr"]}]
    source = write_rows(tmp_path / "a.jsonl", [{"messages": turns}])
    path = shardmill.sft(source, tokenizer=tokenizer, max_length=2000, val_ratio=0, out=tmp_path / "out", **HERE).path
    shardmill.annotate(path, language=True, **HERE)
    assert SftExamples(path).attribute("language").tolist() == ["fr"]


def test_another_release_of_the_model_is_noticed_on_a_node_and_in_an_extension(tokenize, monkeypatch):
    path = tokenize([PROSE["en"]]).path
    shardmill.annotate(path, language=True, **HERE)
    tokenize([PROSE["de"]], append=True)
    before = Dataset.open(path).manifest
    monkeypatch.setattr("shardmill.jobs.annotate.language.installed_model", lambda: "newer")
    with pytest.raises(DataError, match="py3langid_model = .* --overwrite"):
        shardmill.annotate(path, language=True, **HERE)
    with pytest.raises(MachineError, match="another release of py3langid than the driver"):
        shardmill.annotate(path, language=True, overwrite=True, **HERE)
    assert Dataset.open(path).manifest == before
