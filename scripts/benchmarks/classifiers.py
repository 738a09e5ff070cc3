"""`annotate --language` and `annotate --model`."""

import gettext
import json
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

import shardmill
from benchmarks.measure import CORES, GPT2, Bench, cli, in_child, in_children, quietly, report, seconds, watched
from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.attributes import attribute_at
from shardmill.jobs.annotate.language.identifier import RELATIVES, Identifier

_CATALOGS = Path("/usr/share/locale")
_THRESHOLD = 0.65
_TEXTS_OF_EACH = 30
_TRAINING_ROWS = 4000


def _texts_in(path: Path) -> Iterator[str]:
    with open(path, "rb") as file:
        yield from (json.loads(line)["text"] for line in file)


def _small_and_large(bench: Bench) -> tuple[Path, Path]:
    """The corpus as a dataset, and about a tenth of it as another."""
    files, small, large = bench.files("jsonl"), bench.scratch / "small", bench.scratch / "large"
    with shardmill.Session():
        shardmill.tokenize(files[: max(len(files) // 10, 1)], tokenizer=GPT2, out=small, val_ratio=0, quiet=True)
        shardmill.tokenize(files, tokenizer=GPT2, out=large, val_ratio=0, quiet=True)
    return small, large


def _time_and_memory(datasets: tuple[Path, Path], *flags: object) -> float:
    """Reports the memory on each dataset, and gives the seconds on the larger."""
    for dataset in datasets:
        usage = watched(cli("annotate", dataset, *flags))
        tokens = f"at {Dataset.open(dataset).split('train').table.counts['ids'] / 1e6:,.0f} million tokens"
        report(f"  annotate {flags[0]}: the driver", usage.driver, "MB", tokens, most=500)
        report("    a worker, with its model", usage.worker, "MB", tokens, most=1000)
    return usage.seconds


def language(bench: Bench) -> None:
    import py3langid

    files = bench.files("jsonl")
    own = _time_and_memory(_small_and_large(bench), "--language")
    megabytes = sum(len(text.encode()) for path in files for text in _texts_in(path)) / 1e6
    report("annotate --language", megabytes / own, "MB/s", f"{own:.1f} s")
    tokenizing = seconds(
        partial(quietly, cli("tokenize", *files, "--tokenizer", GPT2, "--out", bench.scratch / "again"))
    )
    report("  its time against that of tokenize", own / tokenizing, "times")

    sample = list(islice(_texts_in(files[0]), 1000))
    py3langid.classify("It loads its model now.")
    their_seconds = seconds(lambda: list(map(py3langid.classify, sample)))
    their_rate = CORES * sum(len(text.encode()) for text in sample) / 1e6 / their_seconds
    report("  against py3langid's own loop on each core", megabytes / own / their_rate, "times", "on 1,000 rows")
    language_accuracy()


def language_accuracy() -> None:
    """On the messages of this machine's programs, as people have translated them. Each language counts alike."""
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    identifier, library, rng = Identifier(), LanguageIdentifier.from_model_file(MODEL_FILE, True), random.Random(0)
    if len(messages := _translations(library.labels)) < 10:
        return print(f"{_CATALOGS} has too few translations to measure the accuracy of --language.")
    group_of = {language: group for group in RELATIVES for language in group}

    def text_in(language: str, size: int) -> str:
        return " ".join(rng.sample(messages[language], 100)).encode()[:size].decode(errors="ignore")

    wanted = [language for language in messages for _ in range(_TEXTS_OF_EACH)]
    for size in (50, 250, 3000):
        found, scores = identifier.identify(texts := [text_in(language, size) for language in wanted])
        theirs = np.mean([library.classify(text)[0] == language for text, language in zip(texts, wanted, strict=True)])
        is_near = np.array([own in group_of.get(each, [each]) for own, each in zip(found, wanted, strict=True)])
        detail = f"{len(messages)} languages; py3langid {theirs:.1%}"
        report(f"  right on texts of {size:,} bytes", 100 * np.mean(np.equal(found, wanted)), "%", detail)
        report("    or a close relative", 100 * is_near.mean(), "%")
        report(f"    with a score above {_THRESHOLD}", 100 * np.mean(scores > _THRESHOLD), "%")
        report("    of those, right or a close relative", 100 * is_near[scores > _THRESHOLD].mean(), "%")

    halves = [text_in("en", 2000) + " " + text_in(language, 2000) for language in wanted if language != "en"]
    theirs = np.mean([library.classify(text)[1] > _THRESHOLD for text in halves])
    share = np.mean(identifier.identify(halves)[1] > _THRESHOLD)
    report(f"  texts that are half English, above {_THRESHOLD}", 100 * share, "%", f"py3langid {theirs:.1%}")


def _translations(languages: list[str]) -> dict[str, list[str]]:
    """The longer messages without placeholders or flags, by language, for each language that has a hundred."""
    found = defaultdict[str, set[str]](set)
    for path in _CATALOGS.glob("*/LC_MESSAGES/*.mo"):
        locale = path.parts[-3].partition("_")[0]
        language = {"nb": "no"}.get(locale, locale)
        if language not in languages or language == "en" or "@" in path.parts[-3] or path.name.startswith("iso"):
            continue
        with open(path, "rb") as file:
            try:
                catalog = gettext.GNUTranslations(file)._catalog
            except (ValueError, LookupError):  # it is not in the encoding that it states
                continue
        for english, translated in catalog.items():
            if len(english) > 40 and translated != english and "%" not in english and "--" not in english:
                found[language].add(" ".join(translated.split()))
                found["en"].add(" ".join(english.split()))
    return {language: sorted(found[language]) for language in sorted(found) if len(found[language]) >= 100}


def fasttext_model(bench: Bench) -> None:
    """The model has the shape of DCLM's, with 100 dimensions and word bigrams, but a quarter of its buckets."""
    files, model = bench.files("jsonl"), bench.scratch / "quality.bin"
    in_child(_train, files[0], model)
    datasets = _small_and_large(bench)
    own = _time_and_memory(datasets, "--model", model, "--name", "quality")
    loops = in_children(_library_loop, *((model, files, core) for core in range(CORES)))
    theirs = max(loop_seconds for loop_seconds, _ in loops)
    report("annotate --model against fastText's own loop", 100 * theirs / own, "%", f"{own:.1f} s, {theirs:.1f} s", 80)

    dataset = Dataset.open(datasets[1])
    stored = attribute_at(dataset, "quality", "train", np.arange(len(dataset.split("train"))))
    is_equal = np.concatenate([stored[core::CORES] == scores for core, (_, scores) in enumerate(loops)])
    report("  scores that are equal", 100 * is_equal.mean(), "%", f"{(~is_equal).sum():,} rows differ", least=100)


def _train(source: Path, model: Path) -> None:
    """A model that tells prose from C."""
    import fasttext

    texts = islice(_texts_in(source), _TRAINING_ROWS)
    lines = (f"__label__{'lq' if ';' + chr(10) in text else 'hq'} {' '.join(text.split())}\n" for text in texts)
    (training := model.with_suffix(".txt")).write_text("".join(lines))
    options = {"wordNgrams": 2, "bucket": 500_000, "minCount": 2, "epoch": 2, "lr": 0.5, "verbose": 0}
    fasttext.train_supervised(str(training), thread=10, **options).save_model(str(model))


def _library_loop(model_path: Path, files: list[Path], core: int) -> tuple[float, list[float]]:
    """The seconds and the scores of one core's share of the texts. Reading them and loading the model do not count."""
    import fasttext

    stored_texts = (text for path in files for text in _texts_in(path) if text.strip())
    texts, model = list(islice(stored_texts, core, None, CORES)), fasttext.load_model(str(model_path))
    start = time.perf_counter()
    predictions = [model.predict(text.replace("\n", " "), k=-1) for text in texts]
    return time.perf_counter() - start, [scores[labels.index("__label__hq")] for labels, scores in predictions]
