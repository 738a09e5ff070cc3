"""A tokenizer.json as data."""

from typing import Any

import msgspec

Config = dict[str, Any]  # a tokenizer.json, or a part of one
NO_MODEL = {"type": "WordLevel", "vocab": {}, "unk_token": ""}  # for a pipeline that is built without its vocabulary
_MODEL_SETTINGS = ("byte_fallback", "ignore_merges", "fuse_unk", "continuing_subword_prefix", "end_of_word_suffix")


def as_json(config: Config) -> str:
    """With the standard library's spacing, in a tenth of its time."""
    return msgspec.json.format(msgspec.json.encode(config), indent=0).decode()


def steps_in(part: Config | None, members: str) -> list[Config]:
    """A normalizer or a pre-tokenizer as a list, whether it is none, one or a sequence."""
    return [] if part is None else list(part[members]) if part["type"] == "Sequence" else [part]


def read_config(data: bytes) -> Config | None:
    """A tokenizer.json, if it is one. A class with its own code may keep anything under that name."""
    try:
        config = msgspec.json.decode(data, type=dict)
    except msgspec.DecodeError:
        return None
    return config if isinstance(config.get("model"), dict) else None


def steps_of(config: Config) -> list[Config]:
    """All that a tokenizer.json says of how text is normalized, split and looked up, in one spelling."""
    from tokenizers import Tokenizer

    pipeline = {part: config.get(part) for part in ("normalizer", "pre_tokenizer")}
    spelled_out = msgspec.json.decode(Tokenizer.from_str(as_json(pipeline | {"model": NO_MODEL})).to_str())
    steps = steps_in(spelled_out["normalizer"], "normalizers") + steps_in(spelled_out["pre_tokenizer"], "pretokenizers")
    switched_on = {name: value for name in _MODEL_SETTINGS if (value := config["model"].get(name))}
    return [*({name: value for name, value in step.items() if name != "trim_offsets"} for step in steps), switched_on]


def rebuild_backend(serialized: str) -> Any:
    from tokenizers import AddedToken, Tokenizer, models

    if '"type": "Unigram"' not in serialized:  # within a token, the quotes would be escaped
        return Tokenizer.from_str(serialized)
    # The library's JSON parser can change a score's last bit, and so the ids. msgspec's is exact.
    config = msgspec.json.decode(serialized)
    model = config["model"]
    backend = Tokenizer.from_str(as_json(config | {"model": NO_MODEL, "added_tokens": []}))
    backend.model = models.Unigram(list(map(tuple, model["vocab"])), model["unk_id"], model["byte_fallback"])
    backend.add_tokens(
        [AddedToken(**{k: v for k, v in token.items() if k != "id"}) for token in config["added_tokens"]]
    )
    return backend
