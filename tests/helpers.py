import functools
import hashlib
import io
import json
import os
import random
import resource
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT / "tests/samples"
HERE = {"workers": 0, "quiet": True}
EOS = "<|endoftext|>"
SPECIAL = [
    *(EOS, "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    *("<|eom_id|>", "<start_of_turn>", "<end_of_turn>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]"),
    "[/TOOL_RESULTS]",
]
WORDS = [
    "the",
    "mill",
    "turns",
    "all",
    "night,",
    "wheat",
    "flour",
    "42",
    "1789",
    "déjà",
    "vu",
    "水車が回る。",
    "Жук",
    "don't",
    "x=f(y);",
    "🙂",
    "\n",
    "\t",
    "stone",
]


def make_texts(count, rng, most=40):
    return [f"{n} " + " ".join(rng.choices(WORDS, k=rng.randint(1, most))) for n in range(count)]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return path


def write_texts(path, texts):
    return write_rows(path, [{"text": text} for text in texts])


@functools.cache
def reference(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


@functools.cache
def downloaded(name):
    """The folder of a Hub tokenizer, so that later loads need no request."""
    from huggingface_hub import try_to_load_from_cache

    reference(name)
    return os.path.dirname(try_to_load_from_cache(name, "tokenizer.json"))


def expected_ids(tokenizer, texts, eos=True, **options):
    loaded = reference(str(tokenizer))
    return [loaded(t, add_special_tokens=False, **options)["input_ids"] + [loaded.eos_token_id] * eos for t in texts]


def train_bpe(seed=0, pattern=None, size=600):
    from tokenizers import Tokenizer

    return Tokenizer.from_str(_trained_bpe(seed, pattern, size))


@functools.cache
def _trained_bpe(seed, pattern, size):
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pattern is None)
    if pattern:
        split = pre_tokenizers.Split(Regex(pattern), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, backend.pre_tokenizer])
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    rng = random.Random(seed)
    backend.train_from_iterator(make_texts(400, rng) + [hard_text(rng) for _ in range(400)], trainer)
    return backend.to_str()


def hard_text(rng, length=30):
    """Made of what pre-tokenizers disagree on."""
    pieces = [
        *WORDS,
        *" " * 8,
        *"\n\n\r\t'.,;/-",
        "'S",
        "'ll",
        "  ",
        "\r\n",
        "1234",
        "\u00a0",
        "\u2028",
        "e\u0301",
        "\u017f",
    ]
    pieces += [
        "\u180e",
        "\x04",
        "\x00",
        "\u3000",
        "ABC",
        "aB",
        "\u0663",
        "\U0001f9d1\u200d",
        "，",
        EOS,
        "<s>",
        "\u212b",
    ]
    return "".join(rng.choices(pieces, k=rng.randint(1, length)))


def save_tokenizer(backend, folder, **config):
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(backend if isinstance(backend, str) else backend.to_str(), "utf-8")
    settings = {"tokenizer_class": "TokenizersBackend", "eos_token": EOS, "bos_token": "<s>"} | config
    (folder / "tokenizer_config.json").write_text(json.dumps({k: v for k, v in settings.items() if v is not None}))
    return folder


def array_file(path, sha256):
    return Path(path, "arrays", sha256[:2], f"{sha256}.npy")


def trainers_can_run():
    from transformers import Trainer

    return hasattr(Trainer, "get_resumed_dataloader")


def arrays_in(path):
    return list(Path(path, "arrays").rglob("*.npy"))


def stored(path, split="train", column="ids"):
    """A split's rows, read with NumPy alone, as docs/format.md says."""
    path = Path(getattr(path, "path", path))
    table = json.loads((path / "manifest.json").read_text())["splits"][split]
    rows = []
    for shard in np.load(array_file(path, table["shards"]["sha256"])):
        values, ends = (np.load(array_file(path, shard[name].decode())) for name in (column, "ends"))
        rows += [row.tolist() for row in np.split(values, ends[:-1])]
    return rows


def file_hashes(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def resign(path, change):
    """Edit a manifest as an attacker would: with a fresh checksum."""
    from shardmill.formats.table.digest import hash_json

    body = json.loads(path.read_text())
    del body["checksum"]
    change(body)
    path.write_text(json.dumps(body | {"checksum": hash_json(body)}, indent=1))


def command(*arguments):
    return [sys.executable, "-m", "shardmill", *map(str, arguments)]


def run(*arguments, status=0, limits=None, **options):
    def limit():
        for kind, most in (limits or {}).items():
            resource.setrlimit(kind, (most, most))

    done = subprocess.run(command(*arguments), capture_output=True, text=True, timeout=180, preexec_fn=limit, **options)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def receipts(out):
    return list(Path(out, ".shardmill").glob("*.json"))


def picture(number=0, mode="RGB", format="JPEG", size=(48, 40)):
    """Its red channel tells its number."""
    from PIL import Image

    buffer = io.BytesIO()
    Image.new("RGB", size, (number * 10 % 256, 90, 160)).convert(mode).save(buffer, format)
    return buffer.getvalue()


def number_of(image):
    return round(image.getpixel((5, 5))[0] / 10)


def write_tar(path, members, format=tarfile.PAX_FORMAT, mtime=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=format) as tar:
        for name, data in members:
            member = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
            member.size, member.mtime = len(data), mtime
            tar.addfile(member, io.BytesIO(data))
    return path


def write_samples(path, numbers):
    def members(n):
        return (
            (f"{n:03d}.jpg", picture(n)),
            (f"{n:03d}.txt", b"caption %d" % n),
            (f"{n:03d}.json", b'{"uid": "u%d"}' % n),
        )

    return write_tar(path, [member for n in numbers for member in members(n)], mtime=1.5)


def write_bank(path, numbers, key="{:03d}", width=4):
    """Each vector repeats its key's number."""
    import torch

    path.parent.mkdir(parents=True, exist_ok=True)
    vectors = torch.tensor(list(numbers), dtype=torch.float16)[:, None].repeat(1, width)
    torch.save({"keys": [key.format(n) for n in numbers], "emb": vectors}, path)
    return path
