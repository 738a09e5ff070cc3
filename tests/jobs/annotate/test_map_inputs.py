"""The attributes that an `annotate --map` function reads: after an append, an overwrite or a wider selection."""

import pytest

import shardmill
from shardmill import DataError, UsageError
from shardmill.formats.dataset import Dataset
from tests.helpers import HERE
from tests.jobs.annotate.mapped import annotate, values


def test_a_change_to_an_attribute_that_the_function_has_read_is_noticed(numbered):
    def doubled(batch):
        return {"doubled": [2 * value for value in batch["base"]]}

    def set_base(factor, **options):
        return annotate(path, lambda batch: {"base": [factor * n for n in batch["n"]]}, **options)

    path = numbered(range(10))
    set_base(1)
    annotate(path, doubled)
    annotate(path, lambda batch: {"unrelated": list(map(len, batch["text"]))})
    numbered(range(10, 15), append=True)
    with pytest.raises(DataError, match="'base' covers only the first 10"):
        annotate(path, doubled, skip_errors=True)
    set_base(1)
    annotate(path, doubled)
    assert values(path, "doubled") == list(range(0, 30, 2))

    [remark] = [remark for remark in set_base(5, overwrite=True).remarks if "keeps its values" in remark]
    assert "'doubled' was computed from the earlier 'base'" in remark
    assert "made before 'base' changed" in str(shardmill.info(path))
    with pytest.raises(DataError, match="computed before 'base' changed. Pass --overwrite"):
        annotate(path, doubled)
    annotate(path, doubled, overwrite=True)
    assert values(path, "doubled") == list(range(0, 150, 10))


def base(batch):
    return {"base": [float(n) for n in batch["n"]]}


def in_a_frame(batch):
    import pandas as pd

    return pd.DataFrame(batch)


# Ways to read `base` that would not notice if it were missing.
LENIENT = [
    lambda batch: batch.get("base", [0.0] * len(batch["n"])),
    lambda batch: batch["base"] if "base" in batch else [0.0] * len(batch["n"]),
]
IN_BULK = [
    lambda batch: [dict(zip(batch, row, strict=True)).get("base", 0.0) for row in zip(*batch.values(), strict=True)],
    lambda batch: in_a_frame(batch)["base"],
    lambda batch: batch.copy().get("base", [0.0] * len(batch["n"])),
]


@pytest.mark.parametrize("reading", [*LENIENT, *IN_BULK])
def test_an_attribute_that_lacks_the_new_rows_is_never_left_out_in_silence(numbered, reading):
    def copied(batch):
        return {"copy": reading(batch)}

    path = numbered(range(5))
    annotate(path, base)
    annotate(path, copied, skip_errors=True)
    annotate(path, lambda batch: {"later": batch["copy"]})  # which `copied` need not wait for
    numbered(range(5, 8), append=True)
    with pytest.raises(DataError, match="'base' covers only the first 5"):
        annotate(path, copied, skip_errors=True)
    annotate(path, base)
    annotate(path, copied, skip_errors=True)
    assert values(path, "copy") == list(range(8))


@pytest.mark.parametrize("reading", [*LENIENT, lambda batch: batch["base"], IN_BULK[1]])
def test_a_function_cannot_replace_what_it_reads(numbered, reading):
    path = numbered(range(5))
    annotate(path, base)
    with pytest.raises(DataError, match="'base', which it also replaces|On every row"):
        annotate(path, lambda batch: {"base": [x + 1 for x in reading(batch)]}, overwrite=True, skip_errors=True)
    assert values(path, "base") == list(range(5))


def test_new_rows_are_given_the_attributes_that_the_old_ones_had(numbered):
    def copied(batch):
        return {"copy": LENIENT[0](batch)}

    path = numbered(range(3))
    annotate(path, copied)
    numbered(range(3, 5), append=True)
    annotate(path, base)
    annotate(path, copied)
    assert values(path, "copy") == [0] * 5

    annotate(path, copied, overwrite=True)
    numbered(range(5, 7), append=True)
    shardmill.prune(path, "base", quiet=True)
    with pytest.raises(DataError, match="'base', which the old rows had, and which has been pruned"):
        annotate(path, copied)


def test_a_function_cannot_read_what_its_own_command_makes(numbered):
    path = numbered(range(3))
    for overwrite in (False, True):
        with pytest.raises(DataError, match="'language', which this command makes too. Run --map as a second"):
            annotate(path, lambda batch: {"copy": batch["language"]}, language=True, overwrite=overwrite)
        shardmill.annotate(path, language=True, **HERE)


def test_what_is_computed_from_an_outdated_attribute_is_outdated_too(numbered):
    def choose(name, where, **options):
        return shardmill.select(path, name=name, where=where, **HERE, **options)

    path = numbered(range(10))
    choose("few", "n < 3")
    annotate(path, base, split="few")
    annotate(path, lambda batch: {"second": batch["base"]})
    annotate(path, lambda batch: {"third": batch["second"]})
    choose("few", "n < 6", overwrite=True)
    with pytest.raises(DataError, match="'third' comes from 'base', which was computed on the selection 'few' alone"):
        choose("final", "third >= 0")
    annotate(path, base, split="few", overwrite=True)
    assert str(shardmill.info(path)).count("made before 'base' changed") == 2
    assert "'third' was computed before 'base' changed" in str(choose("final", "third >= 0"))


def test_an_attribute_cannot_be_replaced_on_a_selection_that_is_made_from_it(numbered):
    path = numbered(range(10))
    annotate(path, base)
    shardmill.select(path, name="few", where="base < 3", **HERE)
    with pytest.raises(UsageError, match="is made from 'base', which this command would replace"):
        annotate(path, base, split="few", overwrite=True)


def test_an_overwrite_takes_over_only_what_the_function_computes_and_names_what_it_leaves(numbered):
    def through_a_frame(batch):
        return in_a_frame(batch).assign(thrice=lambda frame: 3 * frame["n"]).to_dict("list")

    path = numbered(range(5))
    annotate(path, lambda batch: base(batch) | {"beside": batch["n"]})
    annotate(path, through_a_frame)
    before = Dataset.open(path).manifest
    annotate(path, through_a_frame, overwrite=True)
    assert Dataset.open(path).manifest == before
    assert "Still from the earlier command: 'beside'." in str(annotate(path, base, overwrite=True))
