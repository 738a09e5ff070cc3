"""A tokenizer.json as plain data: reading it, comparing it, and building a `tokenizers.Tokenizer` from it."""

from typing import Any

import msgspec

Config = dict[str, Any]  # a tokenizer.json, or a part of one
METASPACE = "\u2581"  # how SentencePiece writes a space
_MODEL_SETTINGS = ("byte_fallback", "ignore_merges", "fuse_unk", "continuing_subword_prefix", "end_of_word_suffix")


def as_json(config: Config) -> str:
    """Serialize a tokenizer.json with the standard library's spacing, in a tenth of that library's time."""
    return msgspec.json.format(msgspec.json.encode(config), indent=0).decode()


def without_vocabulary(config: Config) -> Any:
    """Build a `tokenizers.Tokenizer` with the normalizer and pre-tokenizer of `config`. That is quick."""
    from tokenizers import Tokenizer

    no_model = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
    return Tokenizer.from_str(as_json(config | {"model": no_model, "added_tokens": []}))


def steps_in(part: Config | None, members: str) -> list[Config]:
    """A normalizer or a pre-tokenizer as a list of steps, whether it is null, one step or a `Sequence`."""
    return [] if part is None else list(part[members]) if part["type"] == "Sequence" else [part]


def depends_on_neighbours(added_token: Config) -> bool:
    """Whether a word that holds this added token may have other ids alone than within its text."""
    return any(added_token[flag] for flag in ("single_word", "lstrip", "rstrip"))


def read_config(data: bytes) -> Config | None:
    """Parse a tokenizer.json, or give None. A class with its own code may keep anything under that name."""
    try:
        config = msgspec.json.decode(data, type=dict)
    except msgspec.DecodeError:
        return None
    return config if isinstance(config.get("model"), dict) else None


def steps_of(config: Config) -> list[Config]:
    """All that a tokenizer.json says of how text is normalized, split and looked up, in a form that can be compared."""
    pipeline = {part: config.get(part) for part in ("normalizer", "pre_tokenizer")}
    explicit = msgspec.json.decode(without_vocabulary(pipeline).to_str())  # the library fills in each default
    steps = steps_in(explicit["normalizer"], "normalizers") + steps_in(explicit["pre_tokenizer"], "pretokenizers")
    switched_on = {name: value for name in _MODEL_SETTINGS if (value := config["model"].get(name))}
    return [*({name: value for name, value in step.items() if name != "trim_offsets"} for step in steps), switched_on]


def is_run_as_written(saved: Config, run: Config) -> bool:
    """Whether a saved tokenizer.json is, but for its spelling, the one that transformers runs.

    Other files may declare more added tokens, or change how one matches. A Unigram's scores are not compared, since
    the library's parser can change their last bits.
    """
    ours, theirs = saved["model"], run["model"]
    if ours.get("type", theirs["type"]) != theirs["type"] or steps_of(saved) != steps_of(run):
        return False
    added = [{(token["id"], token["content"]) for token in each.get("added_tokens", [])} for each in (saved, run)]
    settings = {*ours, "dropout", "unk_token"} - {"type", "vocab", "merges"}
    if not added[0] <= added[1] or any((ours.get(name) or None) != (theirs.get(name) or None) for name in settings):
        return False
    if theirs["type"] == "Unigram":
        return [piece for piece, _ in ours["vocab"]] == [piece for piece, _ in theirs["vocab"]]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in ours.get("merges", [])]
    return bool(ours.get("vocab") == theirs["vocab"] and merges == theirs.get("merges", []))


def rebuild_backend(serialized: str) -> Any:
    """Build the `tokenizers.Tokenizer` that `serialized` was written from, with exactly its ids."""
    from tokenizers import AddedToken, Tokenizer, models

    if '"type": "Unigram"' not in serialized:  # within a token, the quotes would be escaped
        return Tokenizer.from_str(serialized)
    # The library's JSON parser can change a score's last bit, and so the ids. msgspec's is exact.
    config = msgspec.json.decode(serialized)
    model = config["model"]
    backend = without_vocabulary(config)
    backend.model = models.Unigram(list(map(tuple, model["vocab"])), model["unk_id"], model["byte_fallback"])
    backend.add_tokens(
        [AddedToken(**{k: v for k, v in token.items() if k != "id"}) for token in config["added_tokens"]]
    )
    return backend
