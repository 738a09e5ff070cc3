"""The micro-batches of torchtitan's loader, which need no torchtitan."""

from itertools import chain, islice

import pytest

from shardmill import UsageError
from shardmill.loaders import SftExamples
from shardmill.trainers.shifted import DataSettings, ShiftedMicroBatches
from tests.helpers import stored
from tests.loaders.growing import plain


def targets_in(sequences):
    """Each trained token, with all that it is predicted from."""
    found = []
    for inputs, labels, positions in plain(sequences):
        found += [(inputs[at - positions[at] : at + 1], label) for at, label in enumerate(labels) if label != -100]
    return sorted(found)


def once(path, length, **settings):
    return list(
        chain.from_iterable(
            ShiftedMicroBatches(DataSettings(path=path, repeat=False, **settings), length, 3 * length, 0, 1)
        )
    )


def test_each_label_is_the_next_token_of_its_own_document(tokens):
    documents = stored(tokens)
    longest = max(map(len, documents))
    expected = sorted((ids[:at], ids[at]) for ids in documents for at in range(1, len(ids)))
    assert targets_in(once(tokens, longest - 1, samples="packs")) == expected

    stream = [(number, id_) for number, ids in enumerate(documents) for id_ in ids]
    windows = [stream[at : at + 17] for at in range(0, len(stream) - 16, 17)]
    within = [
        ([id_ for own, id_ in each[:at] if own == each[at][0]], each[at][1]) for each in windows for at in range(1, 17)
    ]
    assert targets_in(once(tokens, 16)) == sorted(target for target in within if target[0])
    across = [([id_ for _, id_ in each[:at]], each[at][1]) for each in windows for at in range(1, 17)]
    assert targets_in(once(tokens, 16, samples="plain windows")) == sorted(across)


def test_of_examples_only_the_answers_are_trained(examples):
    rows = [plain(example) for example in SftExamples(examples)]
    expected = [
        (row["input_ids"][:at], label) for row in rows for at, label in enumerate(row["labels"]) if label != -100
    ]
    assert targets_in(once(examples, 199)) == sorted(expected)


@pytest.mark.parametrize("order", [{}, {"block_size": 4, "block_window": 3}])
def test_a_step_has_the_same_samples_on_any_number_of_ranks_also_across_epochs(tokens, order):
    def steps(ranks, samples_in_a_micro_batch):
        settings, each = DataSettings(path=tokens, **order), 12 // ranks // samples_in_a_micro_batch
        loaders = [
            iter(ShiftedMicroBatches(settings, 500, 500 * samples_in_a_micro_batch, rank, ranks))
            for rank in range(ranks)
        ]
        return [
            sorted(plain([one for loader in loaders for some in islice(loader, each) for one in some]))
            for _ in range(7)
        ]

    assert sum(map(len, stored(tokens))) < 500 * 12 * 3
    assert steps(1, 1) == steps(2, 3) == steps(4, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"split": {"web": "val"}}, "split names sources that path lacks"),
        ({"max_epochs": 2}, "max_epochs needs stages"),
        ({"samples": "documents"}, 'samples is "windows"'),
        ({"stages": [[1e4, {"data": 1}, 8]]}, "sets the size of each step itself"),
        ({"path": {"a": "a", "b": "b"}}, "Several sources need stages"),
    ],
)
def test_settings_that_cannot_hold_are_refused(tokens, settings, message):
    with pytest.raises(UsageError, match=message):
        ShiftedMicroBatches(DataSettings(**{"path": tokens} | settings), 16, 32, 0, 1)
