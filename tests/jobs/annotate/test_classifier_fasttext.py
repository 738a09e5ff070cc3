"""`annotate --model` with fastText, against that library's own `predict`; and the choice of a label."""

import gzip
import hashlib
import json
import os
import pickle
import random
import shutil
import struct
import sys

import fasttext
import fsspec
import numpy as np
import pytest
from werkzeug import Request, Response

import shardmill
from shardmill import DataError, ShardmillError, UsageError
from shardmill.formats.dataset import Dataset
from shardmill.jobs.annotate.classifier.fasttext_file import read_contents
from shardmill.jobs.annotate.classifier.fasttext_model import PlainFastTextClassifier
from shardmill.jobs.annotate.classifier.finding import find_classifier
from shardmill.jobs.annotate.classifier.labels import plain_label
from shardmill.jobs.options import AnnotateOptions
from shardmill.loaders import TokenDocuments
from shardmill.storage.files import Source
from tests.cluster.servers import serving
from tests.helpers import HERE, WORDS, file_hashes, hard_text

TOPICS = {"grain": "wheat flour stone", "night": "night, turns all", "other": "Жук déjà vu"}


def trained(folder, words_by_label, **options):
    rng, lines = random.Random(0), []
    for label, words in list(words_by_label.items()) * 60:
        lines.append(f"__label__{label} " + " ".join(rng.choices(words.split(), k=6) + rng.choices(WORDS[:3], k=2)))
    (folder / "train.txt").write_text("\n".join(lines) + "\n")
    # Each of fastText's threads initializes a tenth of the weights.
    settings = {"dim": 10, "wordNgrams": 2, "bucket": 500, "epoch": 30, "lr": 1, "thread": 11, "verbose": 0} | options
    return fasttext.train_supervised(str(folder / "train.txt"), **settings)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fasttext")
    quality = trained(folder, {"cc": TOPICS["other"], "hq": TOPICS["grain"]}, minn=2, maxn=3)
    quality.save_model(str(folder / "quality.bin"))
    quality.quantize(cutoff=300, qnorm=True, dsub=4)
    quality.save_model(str(folder / "quality.ftz"))
    trained(folder, {"cc": TOPICS["other"], "hq": TOPICS["grain"]}, wordNgrams=3).save_model(str(folder / "plain.bin"))
    topics = trained(folder, TOPICS, loss="hs")
    topics.set_matrices(topics.get_input_matrix(), 9 * topics.get_output_matrix())  # to be sure of some texts
    topics.save_model(str(folder / "topics.bin"))
    return folder


@pytest.fixture
def rows():
    rng = random.Random(0)
    return [*TOPICS.values(), *(f"mill {hard_text(rng)}" for _ in range(60))]


@pytest.fixture
def path(tokenize, rows):
    return tokenize(rows).path


def annotate(path, model, name="quality", **options):
    return shardmill.annotate(path, model=model, name=name, **HERE, **options)


def values(path, name="quality"):
    return TokenDocuments(path).attribute(name).tolist()


def by_the_library(model, texts):
    loaded = fasttext.load_model(str(model))
    return [dict(zip(*loaded.predict(text.replace("\n", " "), k=-1), strict=True)) for text in texts]


@pytest.mark.parametrize("file", ["quality.bin", "quality.ftz", "plain.bin"])
def test_the_positive_label_is_taken_and_its_scores_are_those_of_the_library(path, rows, models, file):
    summary = annotate(path, models / file)
    assert values(path) == [each["__label__hq"] for each in by_the_library(models / file, rows)]
    assert "'quality' is the score of the label 'hq'" in str(summary)
    for label in ("hq", "__label__hq", "HQ"):
        assert annotate(path, models / file, label=label).status == "unchanged"
    with pytest.raises(DataError, match="label = 'hq', and this command has 'cc'"):
        annotate(path, models / file, label="cc")


def test_a_label_that_hierarchical_softmax_leaves_out_scores_zero(path, rows, models):
    wanted = by_the_library(models / "topics.bin", rows)
    assert min(map(len, wanted)) < len(TOPICS)
    for label in TOPICS:
        annotate(path, models / "topics.bin", label, label=label)
        assert values(path, label) == [each.get(f"__label__{label}", 0) for each in wanted]


def test_the_best_label_is_stored_as_a_string_beside_its_score(path, rows, models):
    summary = annotate(path, models / "topics.bin", "topic", best_label=True)
    wanted = by_the_library(models / "topics.bin", rows)
    assert values(path, "topic")[:3] == list(TOPICS)
    assert values(path, "topic_score") == [max(each.values()) for each in wanted]
    assert summary.findings["labels"] == {label: values(path, "topic").count(label) for label in TOPICS}


@pytest.mark.parametrize("settings", [{"dim": 37}, {"wordNgrams": 1, "minCount": 200}], ids=["bigrams", "without </s>"])
def test_the_compiled_loops_give_the_probabilities_of_the_library(tmp_path, settings):
    library, rng = trained(tmp_path, TOPICS, **settings), random.Random(1)
    library.save_model(str(tmp_path / "model.bin"))
    model = find_classifier(AnnotateOptions("unused", model=tmp_path / "model.bin", name="x"))
    assert isinstance(model, PlainFastTextClassifier)
    pieces = [*WORDS, "__label__night", "__label__x", "__label_", "a</s>", "whea", "wheats", "\0", "\v", "\f", "\x1c"]
    texts = ["", "a", "a b c", *(hard_text(rng) + " ".join(rng.choices(pieces, k=n)) for n in range(200))]
    wanted = [dict(zip(*library.predict(text.replace("\n", " "), k=-1), strict=True)) for text in texts]
    for number, label in enumerate(library.labels):
        assert model.predict(texts, number).scores.tolist() == [each.get(label, 0) for each in wanted]
    best = [library.labels.index(max(each, key=each.get)) if each else -1 for each in wanted]
    assert model.predict(texts, None).labels.tolist() == best


def test_a_plain_model_that_gives_nan_is_refused(path, models, tmp_path):
    (bad := tmp_path / "bad.bin").write_bytes((models / "plain.bin").read_bytes()[:-4] + np.float32("nan").tobytes())
    with pytest.raises(DataError, match="gives NaN"):
        annotate(path, bad)


@pytest.mark.parametrize("file", ["quality.bin", "plain.bin"])
def test_all_of_a_text_is_read_past_newlines_and_fasttexts_own_end_of_line(tokenize, models, file):
    path = tokenize(["vu wheat flour", "vu\nwheat\r\nflour\n", "vu </s> wheat flour", "</s> </s>\nvu wheat flour"]).path
    annotate(path, models / file)
    assert len(set(values(path))) == 1


@pytest.mark.parametrize(
    ("labels", "name", "wanted"),
    [
        ("cc hq", "quality", "hq"),
        ("hq lq", "dclm", "hq"),
        ("NEGATIVE POSITIVE", "sentiment", "POSITIVE"),
        ("NEGATIVE POSITIVE", "negative", "NEGATIVE"),
        ("1 0", "score", "1"),
        ("-1 1", "score", "1"),
        ("False True", "educational", "True"),
        ("low-quality high-quality", "quality", "high-quality"),
        ("non-toxic toxic", "toxic_score", "toxic"),
        ("good bad", "is_bad", "bad"),
        ("1 2", "score", None),
        ("LABEL_0 LABEL_1", "quality", None),
        ("good excellent", "quality", None),
        ("good high", "quality", None),
        ("good bad", "toxicity", None),
        ("hq lq", "low_quality", None),
        ("NEGATIVE POSITIVE", "negativity", None),
        ("spam ham", "not_spam", None),
        ("cat dog", "quality", None),
        ("high mid low", "quality", None),
    ],
)
def test_a_label_is_taken_unasked_only_where_the_names_leave_no_doubt(labels, name, wanted):
    for ordered in (labels.split(), labels.split()[::-1]):
        assert plain_label(ordered, name) == (wanted and ordered.index(wanted))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "has the labels .*'night'.* --label, or pass --best-label"),
        ({"label": "day"}, "no label 'day'. It has .*'night'"),
        ({"label": "night", "best_label": True}, "exclude each other"),
        ({"label": "night", "max_length": 9}, "go with a transformers model"),
    ],
)
def test_a_label_that_is_unclear_is_refused_with_the_list(path, models, options, message):
    with pytest.raises(UsageError, match=message):
        annotate(path, models / "topics.bin", **options)


@pytest.mark.parametrize("file", ["quality.bin", "quality.ftz"])
def test_a_file_that_is_cut_anywhere_is_refused(models, tmp_path, file):
    data = (models / file).read_bytes()
    for size in [*range(4, 120), *random.Random(0).sample(range(120, len(data)), 150), len(data) - 1]:
        (cut := tmp_path / "cut.bin").write_bytes(data[:size])
        with pytest.raises(DataError, match=f"ends within the model, after {size:,} bytes"):
            read_contents(Source.at(str(cut)))


def with_number_at(offset, number):
    return lambda data: data[:offset] + struct.pack("<i", number) + data[offset + 4 :]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "It is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (gzip.compress, "unpack it"),
        (pickle.dumps, "not a fastText model. For a transformers model"),
        (lambda data: data[:200], "probably incomplete"),
        (with_number_at(4, 13), "version 13"),
        (with_number_at(8, 11), "damaged in its weights"),
        (with_number_at(36, 2), "holds word vectors"),
        (with_number_at(40, 0), "damaged in its header"),
        (with_number_at(64, 1 << 30), "damaged in its dictionary"),
        (lambda data: data[:-4] + np.float32("nan").tobytes(), "training has diverged"),
    ],
)
def test_a_file_that_is_no_sound_classifier_is_named_and_nothing_is_stored(path, models, tmp_path, spoil, message):
    (bad := tmp_path / "bad.bin").write_bytes(spoil((models / "quality.bin").read_bytes()))
    before = file_hashes(path)
    with pytest.raises(DataError, match=f"bad.bin.*{message}"):
        annotate(path, bad)
    assert file_hashes(path) == before


def test_a_missing_file_or_library_is_named(path, models, monkeypatch):
    with pytest.raises(DataError, match="models/quality.bin does not exist"):
        annotate(path, "models/quality.bin")
    monkeypatch.setitem(sys.modules, "fasttext", None)
    with pytest.raises(UsageError, match=r"pip install 'shardmill\[fasttext\]'"):
        annotate(path, models / "quality.bin")


def test_a_moved_file_extends_the_scores_and_a_changed_one_does_not(path, tokenize, rows, models, tmp_path):
    annotate(path, model := shutil.copy(models / "quality.bin", tmp_path))
    tokenize(["wheat vu"], append=True)
    before, times = Dataset.open(path).manifest, os.stat(model)
    with open(model, "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    os.utime(model, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(DataError, match="already has another attribute named 'quality'"):
        annotate(path, model)
    assert Dataset.open(path).manifest == before
    annotate(path, models / "quality.bin")
    assert values(path) == [each["__label__hq"] for each in by_the_library(models / "quality.bin", [*rows, "wheat vu"])]


def test_a_worker_takes_its_nodes_own_copy_only_if_that_is_the_same(models, tmp_path):
    copy = shutil.copy(models / "quality.bin", tmp_path)
    file = find_classifier(AnnotateOptions("unused", model=copy, name="quality")).file
    os.utime(copy, (1, 1))
    assert file.local_path() == copy
    shutil.copy(models / "topics.bin", copy)
    with pytest.raises(DataError, match="is not the file that the job began with"):
        file.local_path()
    os.unlink(copy)
    with pytest.raises(DataError, match="where every node can read it"):
        file.local_path()


def test_a_worker_keeps_its_model_from_one_stage_to_the_next(models):
    quality, topics = (
        pickle.dumps(find_classifier(AnnotateOptions("unused", model=models / file, name="x")))
        for file in ("quality.bin", "topics.bin")
    )
    assert pickle.loads(quality) is pickle.loads(quality)
    assert len(pickle.loads(topics).labels) == 3


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))


def test_a_url_or_a_folder_gives_the_same_model_as_its_file(path, rows, models, tmp_path, hub_cache):
    fsspec.filesystem("memory").pipe(url := "memory://models/quality.bin", (models / "quality.bin").read_bytes())
    annotate(path, url)
    assert values(path) == [each["__label__hq"] for each in by_the_library(models / "quality.bin", rows)]
    (tmp_path / "clone").mkdir()
    shutil.copy(models / "quality.bin", tmp_path / "clone/model.bin")
    assert annotate(path, tmp_path / "clone").status == "unchanged"
    with pytest.raises(UsageError, match="several models: 'plain.bin', 'quality.bin', 'quality.ftz', 'topics.bin'"):
        annotate(path, models)


def test_a_hub_repository_with_one_file_is_pinned_to_its_commit(path, rows, models, hub_cache, monkeypatch):
    commit, data = "c" * 40, (models / "quality.bin").read_bytes()

    @Request.application
    def hub(request):
        if "mill/quality" not in request.path:
            return Response(status=401, headers={"X-Error-Code": "RepoNotFound"})
        if request.path.startswith("/api/"):
            files = [{"rfilename": name} for name in ("README.md", "model.bin")]
            return Response(json.dumps({"id": "mill/quality", "sha": commit, "siblings": files}))
        if request.path.endswith(f"/{commit}/model.bin"):
            return Response(data, headers={"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'})
        return Response(status=404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})

    with serving(hub) as url:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        assert f"mill/quality@{commit} --label hq" in str(annotate(path, "mill/quality"))
        with pytest.raises(ShardmillError, match="Nothing here has that path, and the Hub has no such model"):
            annotate(path, "mill/missing")
    assert values(path) == [each["__label__hq"] for each in by_the_library(models / "quality.bin", rows)]
