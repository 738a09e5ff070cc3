"""Write small inputs that need no download: python scripts/make_samples.py FOLDER

corpus/      the Python language reference, which comes with Python, a paragraph to a row, with a made-up score
tests.jsonl  three of its paragraphs, as the questions of a benchmark
votes.csv    a number for each of its topics
chats.jsonl  questions about sums
tars/        pictures of one coloured disc each, with captions
features/    each disc's colour, as a teacher's vector would be, in another order than the tars
"""

import io
import json
import random
import sys
import tarfile
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from PIL import Image, ImageDraw

TARS, SAMPLES_EACH = 4, 128


def write_rows(path: Path, rows: Iterable[object]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def chat(first: int, second: int) -> dict[str, object]:
    question = {"role": "user", "content": f"What is {first} + {second}?"}
    return {"messages": [question, {"role": "assistant", "content": f"It is {first + second}."}]}


def disc(colour: tuple[int, ...], rng: random.Random) -> bytes:
    image, jpeg = Image.new("RGB", (96, 96), "grey"), io.BytesIO()
    ImageDraw.Draw(image).circle((rng.randint(32, 64), rng.randint(32, 64)), 30, colour)
    image.save(jpeg, "JPEG")
    return jpeg.getvalue()


def main(folder: Path) -> None:
    for name in ("corpus", "tars", "features"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    rows = [
        {"text": text, "score": min(len(text) // 50, 5), "url": f"python/{name}"}
        for name, topic in sorted(topics.items())
        for text in topic.split("\n\n")
    ]
    write_rows(folder / "corpus/python.jsonl", rows)
    write_rows(folder / "tests.jsonl", [{"question": row["text"]} for row in rows if row["score"] == 5][:3])
    (folder / "votes.csv").write_text("url,votes\n" + "".join(f"python/{name},{len(name)}\n" for name in topics))
    write_rows(folder / "chats.jsonl", (chat(first**3, second) for first in range(25) for second in range(20)))

    rng = random.Random(0)
    colours = {f"{number:05d}": tuple(rng.randbytes(3)) for number in range(TARS * SAMPLES_EACH)}
    for part in range(TARS):
        with tarfile.open(folder / f"tars/discs-{part:04d}.tar", "w") as tar:
            for key in list(colours)[part * SAMPLES_EACH :][:SAMPLES_EACH]:
                for field, data in (("jpg", disc(colours[key], rng)), ("txt", b"a #%02x%02x%02x disc" % colours[key])):
                    (member := tarfile.TarInfo(f"{key}.{field}")).size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    keys = rng.sample(list(colours), len(colours))
    np.savez(folder / "features/colours.npz", keys=keys, emb=np.float16([colours[key] for key in keys]) / 128 - 1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
