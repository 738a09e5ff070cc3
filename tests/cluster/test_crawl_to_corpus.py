"""The whole way from a crawl to a published corpus, by the command line, on two nodes with S3."""

import io
import random
import subprocess
import sys

import fasttext
import pyarrow.parquet as pq
import pytest

import shardmill
from tests.cluster.test_remote_inputs import objects, put
from tests.helpers import expected_ids, save_tokenizer, stored, train_bpe
from tests.jobs.inputs.web_archives import members, page, response

NOUNS = ["miller", "river", "wheel", "stone", "harvest", "village", "farmer", "bridge", "market", "valley", "wagon"]
VERBS = ["follows", "watches", "reaches", "carries", "passes", "remembers", "crosses", "finds", "leaves", "serves"]
SPAM = ["casino", "bonus", "jackpot", "lottery", "winner", "coupon", "discount", "voucher", "prize", "wager"]
NOTICE = "This notice stands at the end of every page, and says that nobody may copy the text without asking the owner."
GERMAN = "Der Müller geht am Morgen über die Brücke, weil das Wasser im Frühling sehr hoch steht und {} Räder treibt."
COMMANDS = """
tokenize {url}/crawl/*.warc.gz --tokenizer {first} --keep url --val-ratio 0 --out {url}/web
annotate {url}/web --signals --language
annotate {url}/web --model {url}/quality.bin --name quality
dedup {url}/web
dedup {url}/web --spans
select {url}/web --name clean --where "language = 'en' and passes_gopher and quality > 0.5 and not duplicate"
tokenize {url}/web --split clean --cut repeated --tokenizer {second} --out {url}/final
export {url}/final --format parquet --text --out {url}/published
"""
PROGRAM = """
import shlex, sys, shardmill
from shardmill.commands import cli
with shardmill.Session(address=sys.argv[1]):
    for line in sys.stdin.read().strip().splitlines():
        cli.main(shlex.split(line), standalone_mode=False)
"""


def prose(rng, nouns):
    def sentence():
        first, second, third, fourth = rng.sample(nouns, 4)
        link, end = rng.choice(["with", "and", "of", "to"]), rng.choice(["today", "again", "slowly", "at night"])
        return f"The {first} {rng.choice(VERBS)} {second} {link} {third}, which {rng.choice(VERBS)} {fourth} {end}."

    return " ".join(sentence() for _ in range(6))


def quality_model(folder, rng):
    lines = [f"__label__{label} {prose(rng, nouns)}\n" for label, nouns in [("hq", NOUNS), ("cc", SPAM)] * 40]
    (folder / "train.txt").write_text("".join(lines))
    # Each of fastText's threads initializes a tenth of the weights.
    model = fasttext.train_supervised(str(folder / "train.txt"), dim=10, epoch=30, lr=1, thread=11, verbose=0)
    model.save_model(str(folder / "quality.bin"))
    return (folder / "quality.bin").read_bytes()


@pytest.mark.long
def test_a_crawl_becomes_a_published_corpus(cluster, s3, tiny, tmp_path):
    rng = random.Random(0)
    good = {f"good/{number}": prose(rng, NOUNS) for number in range(5)}
    # The first page that has the notice is dropped, so the next must stand in for it.
    pages = {"spam": prose(rng, SPAM), "german": " ".join(map(GERMAN.format, range(4))), "short": "The mill.", **good}
    pages["copy"] = good["good/2"].upper()
    records = [response(page(f"{text}</p><p>{NOTICE}"), f"https://mill.example/{name}") for name, text in pages.items()]
    put(f"{s3.url}/crawl/0.warc.gz", b"".join(members([*records[:5], response("Gone", status=404)])))
    put(f"{s3.url}/crawl/1.warc.gz", b"".join(members(records[5:])))
    put(f"{s3.url}/quality.bin", quality_model(tmp_path, rng))
    second = save_tokenizer(train_bpe(size=400), tmp_path / "second")

    commands = COMMANDS.format(url=s3.url, first=tiny, second=second)
    program = [sys.executable, "-c", PROGRAM, cluster.address]
    subprocess.run(program, input=commands, text=True, env=cluster.client, check=True, timeout=300)

    expected = [f"{good['good/0']}\n\n{NOTICE}", *list(good.values())[1:]]
    [data] = [data for name, data in objects(f"{s3.url}/published").items() if name.endswith(".parquet")]
    published = pq.read_table(io.BytesIO(data)).to_pydict()
    assert published["text"] == expected
    assert published["url"] == [f"https://mill.example/{name}" for name in good]
    assert published["language"] == ["en"] * 5
    final = shardmill.pull(f"{s3.url}/final", tmp_path / "final", quiet=True).path
    assert stored(final) == expected_ids(second, expected)
    assert "crawl/1.warc.gz" in shardmill.show(final, 4)
