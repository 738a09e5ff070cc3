"""A whole recipe against datatrove's pipeline, and the cost of changing one's mind afterwards."""

import json
import shutil
import statistics
import time
from pathlib import Path

import numpy as np

from benchmarks.measure import CORES, GPT2, Bench, cli, in_child, quietly, report, seconds
from benchmarks.text import forget_tokenizers
from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.attributes import attribute_at
from shardmill.formats.rows.evidence import kept_row

_PASSES = "passes_gopher and passes_c4 and passes_fineweb"
_CLEAN = f"{_PASSES} and not duplicate"
_RECIPE = f"""
variables: {{corpus: , out: , shortest: 50}}
steps:
  - tokenize ${{corpus}} --tokenizer {GPT2} --keep id --val-ratio 0 --out ${{out}}
  - annotate ${{out}} --signals
  - dedup ${{out}}
  - select ${{out}} --name clean --where "{_CLEAN} and gopher_word_count >= ${{shortest}}"
"""


def _ids_in(folder: Path) -> set[str]:
    return {json.loads(line)["id"] for path in folder.glob("*.jsonl") for line in path.read_bytes().splitlines()}


def _datatrove(bench: Bench, files: list[Path], name: str) -> float:
    """Its seconds on copies of some files, without its imports. It writes into the scratch folder of that name."""
    (source := bench.scratch / f"{name}-input").mkdir()
    for file in files:
        shutil.copy(file, source)
    return float(quietly(bench.peer("recipe", source, GPT2, "<|endoftext|>", bench.scratch / name, CORES)))


def recipe(bench: Bench) -> None:
    """Each row of `prose` has an `id`. datatrove gets a file for each core, and the rows are in a random order.

    Its time for all files is its time for a few rows, and the rest in proportion.
    """
    files, out = bench.files("prose"), bench.scratch / "set"
    (path := bench.scratch / "recipe.yaml").write_text(_RECIPE)
    command = cli("run", path, "--set", f"corpus={files[0].parent}", "--set", f"out={out}")
    sample, few_rows = files[:CORES], [bench.scratch / file.name for file in files[:CORES]]
    for file, short in zip(sample, few_rows, strict=True):
        short.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:20]))

    def ours() -> float:
        shutil.rmtree(out, ignore_errors=True)
        return seconds(lambda: quietly(command))

    ours()  # this compiles the loops
    forget_tokenizers()
    first, times = ours(), [ours(), ours()]
    on_the_sample, fixed = _datatrove(bench, sample, "peer"), _datatrove(bench, few_rows, "few")
    own = statistics.median([*times, ours(), ours(), ours()])
    size, sample_size = (sum(file.stat().st_size for file in each) for each in (files, sample))
    theirs = fixed + (on_the_sample - fixed) * size / sample_size
    detail = f"{own:.1f} s and {theirs:.0f} s for {size / 1e6:.0f} MB. It took {on_the_sample:.0f} s for its sample"
    report("filters, MinHash and tokenizing, against datatrove", theirs / own, "times", detail, least=60)
    report("  on a machine that has not seen the tokenizer", theirs / first, "times", f"{first:.1f} s")
    quietly([*command, "--set", f"corpus={bench.scratch}/peer-input", "--set", f"out={bench.scratch}/sample"])
    _report_agreement(Dataset.open(bench.scratch / "sample"), bench.scratch / "peer")
    _report_a_change(out, command)


def _report_agreement(dataset: Dataset, peer: Path) -> None:
    rows = np.arange(len(dataset.split("train")))
    ids, is_clean, length = (attribute_at(dataset, name, "train", rows) for name in ("id", "clean", "length"))
    passes = np.all([attribute_at(dataset, name, "train", rows) for name in _PASSES.split(" and ")], axis=0)
    their_passes, is_removed = (np.isin(ids.astype(str), list(_ids_in(peer / name))) for name in ("passed", "removed"))
    their_clean = their_passes & ~is_removed
    report("  rows that pass our filters", 100 * passes.mean(), "%", f"of {len(rows):,}", least=100 / 3)
    report("  rows on which the filters agree", 100 * np.mean(passes == their_passes), "%")
    report("  rows that both keep or both drop", 100 * np.mean(is_clean == their_clean), "%")
    groups = np.array([(match[1] if (match := kept_row(dataset, "train", row)) else row) for row in rows.tolist()])
    own_groups, their_groups = set(groups[is_clean].tolist()), set(groups[their_clean].tolist())
    detail = f"we keep {is_clean.sum():,} rows, and it {their_clean.sum():,}"
    shared = len(own_groups & their_groups)
    report("  of its texts, those that we keep in any copy", 100 * shared / len(their_groups), "%", detail)
    report("  of our texts, those that it keeps in any copy", 100 * shared / len(own_groups), "%")
    their_tokens = sum(path.stat().st_size for path in (peer / "tokens").glob("*.ds")) // 2
    detail = f"{length[is_clean].sum():,} and {their_tokens:,}"
    report("  our tokens, against its", 100 * length[is_clean].sum() / their_tokens, "%", detail)


def _opening(path: Path) -> float:
    from shardmill.loaders import ResumableLoader, TokenWindows

    start = time.perf_counter()
    next(iter(ResumableLoader(TokenWindows(path, 2048, "clean"), 32)))
    return time.perf_counter() - start


def _report_a_change(out: Path, run: list[str]) -> None:
    """The time of the whole command, and then to a trainer's first batch, which has imported PyTorch already."""
    by_recipe = [seconds(lambda n=n: quietly([*run, "--set", f"shortest={n}", "--overwrite"])) for n in (60, 70, 80)]
    select = cli("select", out, "--name", "clean", "--overwrite", "--where")
    alone = [seconds(lambda n=n: quietly([*select, f"{_CLEAN} and gopher_word_count >= {n}"])) for n in (90, 100, 110)]
    opening = in_child(_opening, out)
    report("another threshold by `select`, to the first batch", statistics.median(alone) + opening, "s", most=2)
    report("  by running the edited recipe", statistics.median(by_recipe) + opening, "s")
