"""A row whose example would teach something else than it says is refused, until a flag accepts that loss."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill import DataError, UsageError
from tests.helpers import stored
from tests.jobs.sft.chats import CHAT, TOOLS, say

PICTURE = say("user", [{"type": "image"}, {"type": "text", "text": "What?"}])
LOSSES = {
    "tools": ("phi3", {"messages": CHAT, "tools": TOOLS}, {"accept_loss": "tools"}),
    "a fractional weight": ("qwen2_5", {"messages": [CHAT[0], CHAT[1] | {"weight": 0.5}]}, {"accept_loss": "weights"}),
    "a trained question": ("qwen2_5", {"messages": [CHAT[0] | {"loss": True}, CHAT[1]]}, {"accept_loss": "weights"}),
    "an image part": ("smolvlm", {"messages": [PICTURE, CHAT[1]], "images": ["a.png"]}, {"accept_loss": "media"}),
    "an image part alone": ("qwen2_5_vl", {"messages": [PICTURE, CHAT[1]]}, {"accept_loss": "media"}),
    "LLaVA's image": (
        "qwen2_5",
        {"messages": [say("user", "<image>"), CHAT[1]], "image": "a.jpg"},
        {"accept_loss": "media"},
    ),
    "an image's address": ("qwen2_5", {"messages": CHAT, "image_url": "a.jpg"}, {"accept_loss": "media"}),
    "Ollama's images": ("qwen2_5", {"messages": [CHAT[0] | {"images": ["aGk="]}, CHAT[1]]}, {"accept_loss": "media"}),
    "a pair's sound": (
        "qwen2_5",
        {"prompt": "Hear", "completion": "rain", "audio": {"path": "a.wav"}},
        {"accept_loss": "media"},
    ),
    **{
        f"the label {label!r}": ("qwen2_5", {"messages": CHAT, "label": label}, {"labelled": "all"})
        for label in (0, 1, "0", -1.0, "bad")
    },
    "messages as text": (
        "qwen3",
        {"prompt": "a", "completion": json.dumps(CHAT[1:2])},
        {"completion_field": "completion"},
    ),
}


@pytest.mark.parametrize(("name", "row", "options"), LOSSES.values(), ids=LOSSES)
def test_the_refusal_names_the_flag_that_takes_the_row(stock, name, row, options):
    template, [(option, value)] = stock(name), options.items()
    flag = "--completion-field" if option == "completion_field" else f"--{option.replace('_', '-')} {value}"
    with pytest.raises(DataError, match=f"line 2: .*{flag}"):
        template.sft([{"messages": CHAT}, row])
    assert template.sft([{"messages": CHAT}, row], skip_errors=True).ledger["dropped"] == {"error": 1}
    assert len(stored(template.sft([row], **options))) == 1


def test_accepting_one_loss_accepts_no_other(stock):
    phi = stock("phi3")
    with pytest.raises(DataError, match="--accept-loss tools"):
        phi.sft([LOSSES["tools"][1]], accept_loss=["reasoning", "weights", "media", "end-token"])
    with pytest.raises(UsageError, match="--accept-loss is one of"):
        phi.sft([LOSSES["tools"][1]], accept_loss="all")


def test_an_append_accepts_only_the_losses_that_the_dataset_has(stock):
    phi = stock("phi3")
    path = phi.sft([LOSSES["tools"][1]], accept_loss="tools").path
    grown = phi.sft([{"messages": CHAT[:2], "tools": TOOLS}], out=path, append=True)
    assert grown.ledger["notes"] == {"with tools that the template ignores": 2}
    with pytest.raises(DataError, match="--accept-loss weights"):
        phi.sft([LOSSES["a fractional weight"][1]], out=path, append=True)


@pytest.mark.parametrize(
    "fields", [{"label": "sports"}, {"label": 7}, {"images": []}, {"image": None}, {"videos": "[]"}]
)
def test_what_loses_nothing_is_taken(stock, fields):
    qwen = stock("qwen2_5")
    summary = qwen.sft([{"messages": CHAT, **fields}])
    assert (stored(summary), summary.remarks) == ([qwen.applied(CHAT)], [])


def test_numbers_as_labels_choose_rows_by_a_flag_or_by_a_condition(stock):
    qwen, rows = stock("qwen2_5"), [{"messages": CHAT[:2], "label": 1}, {"messages": CHAT[2:], "label": 0}]
    for options in ({"labelled": "good"}, {"where": "label = 1"}):
        assert qwen.trained(qwen.sft(rows, **options)) == [["one<|im_end|>"]]
    with pytest.raises(DataError, match="--labelled good"):
        qwen.sft(rows, keep="label")


def test_a_tables_column_of_images_refuses_the_rows_that_have_one(stock, tmp_path):
    rows = [{"messages": CHAT, "images": images} for images in ([], [{"bytes": b"\xff\xd8", "path": None}], None)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    [loss] = stock("qwen2_5").sft(tmp_path / "a.parquet", skip_errors=True).losses
    assert "row 2: the row has an image" in loss
