"""Opening the *reference*: the tokenizer as the model's authors saved it, run by transformers. Its ids are the truth.

AutoTokenizer rebuilds many pipelines from the vocabulary and the tokenizer's class, and can lose a step on the way:
SmolLM2's tokenizer.json splits digits, and its class does not. Where the two differ in a step, the file is run as it is
written, as servers and transformers 4 run it.
"""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardmill.base.auto_tokenizer import load_auto_tokenizer
from shardmill.base.errors import DataError, ShardmillError
from shardmill.base.retries import with_retries
from shardmill.formats.table.digest import hash_json
from shardmill.storage.files import kind_of
from shardmill.storage.scratch import scratch_folder

Files = dict[str, bytes]
SAVED, CONFIG = "tokenizer.json", "tokenizer_config.json"
_DEFAULTS_OF_A_CLASS = ("padding_side", "truncation_side", "model_input_names")
_COMMON_FILES = (
    *(SAVED, CONFIG, "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "config.json", "tekken.json"),
)


def open_reference(name: str, trust_remote_code: bool) -> Any:
    """Load a tokenizer from a Hub name or a folder, as AutoTokenizer does."""
    if name.startswith((".", "/")) and kind_of(name) != "folder":
        raise DataError(f"The tokenizer {name} is no folder. Give a Hub name, or the folder of a tokenizer.json.")
    try:
        reference = with_retries(f"Loading the tokenizer {name}", lambda: load_auto_tokenizer(name, trust_remote_code))
    except ShardmillError:
        raise
    except Exception as error:  # transformers has no error type of its own
        hint = " To run its code, pass --trust-remote-code." if "trust_remote_code" in str(error) else ""
        raise DataError(f"The tokenizer {name} cannot be loaded: {str(error).strip()}{hint}") from None
    _refuse_misread_tekken(name, reference)
    return reference


def _refuse_misread_tekken(name: str, reference: Any) -> None:
    """transformers 5.6 numbers the ordinary tokens of a tekken.json from 0, over the special ones."""
    if str(getattr(reference, "vocab_file", "")).endswith("tekken.json"):
        ids = list(reference.get_vocab().values())
        if len(set(ids)) < len(ids):
            raise DataError(
                f"This release of transformers misreads the tekken.json of {name}: it gives two tokens one id, so the "
                "ids would not be the model's. Upgrade transformers."
            )


def original_files(name: str, reference: Any, with_code: bool) -> Files:
    """The files that `reference` was loaded from, by name. `with_code` adds the Python files beside them."""
    from huggingface_hub import try_to_load_from_cache

    names, is_folder = sorted({*_COMMON_FILES, *reference.vocab_files_names.values()}), kind_of(name) == "folder"
    found = [os.path.join(name, file) if is_folder else try_to_load_from_cache(name, file) for file in names]
    paths = [Path(path) for path in found if isinstance(path, str) and kind_of(path) == "file"]
    if with_code and paths:
        paths += [path for path in paths[0].parent.iterdir() if path.suffix == ".py"]
    return {path.name: path.read_bytes() for path in paths}


def hash_of_files(files: Files) -> str:
    """A hash of the two files that define most tokenizers."""
    return hash_json([hashlib.sha256(files.get(name, b"")).hexdigest() for name in (SAVED, CONFIG)])


def files_as_saved(name: str, files: Files, reference: Any) -> Files:
    """The tokenizer's files, changed to name a class that runs tokenizer.json, so that nothing is rebuilt."""
    if SAVED not in files:
        raise DataError(
            f"The tokenizer {name} has no {SAVED}, so there is none to run. Leave out --tokenizer-as-saved."
        )
    config = json.loads(files.get(CONFIG, b"{}"))
    for changes_the_pipeline in ("auto_map", "add_prefix_space", "fix_mistral_regex"):
        config.pop(changes_the_pipeline, None)
    # The old class may have supplied these. Both transformers 4 and 5 know the new one's name.
    config |= reference.special_tokens_map | {name: getattr(reference, name) for name in _DEFAULTS_OF_A_CLASS}
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    # These name the model's type, or another format, and either would choose a class again.
    kept = {file: data for file, data in files.items() if file not in ("config.json", "tekken.json")}
    return kept | {CONFIG: json.dumps(config, indent=2, ensure_ascii=False).encode()}


def open_from_files(files: Files, trust_remote_code: bool) -> Any:
    """Load a tokenizer from its files, by way of a temporary folder, since transformers loads from nothing else."""
    with scratch_folder() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        return open_reference(folder, trust_remote_code)


def ids_of(reference: Any, texts: list[str], special_as_text: bool) -> list[list[int]]:
    """Each text's ids from a tokenizer of transformers, without the special tokens that it would put around them."""
    options = {"add_special_tokens": False, "split_special_tokens": special_as_text, "verbose": False}
    return [reference(text, **options)["input_ids"] for text in texts]


def _saved_encoder(files: Files, reference: Any, special_as_text: bool) -> Callable[[str], list[int]] | None:
    """Encodes by tokenizer.json alone, with the added tokens that the other files declare. None if it cannot load."""
    from tokenizers import Tokenizer, models

    try:
        saved = Tokenizer.from_buffer(files[SAVED])
    except ValueError:
        return None
    if isinstance(saved.model, models.Unigram) and hasattr(reference, "backend_tokenizer"):
        saved.model = reference.backend_tokenizer.model  # the library's parser can change a score's last bit
    saved.no_truncation()
    saved.no_padding()
    saved.encode_special_tokens = special_as_text
    own = saved.get_added_tokens_decoder()
    saved.add_tokens([token for id_, token in sorted(reference.added_tokens_decoder.items()) if own.get(id_) != token])
    return lambda text: list(saved.encode(text, add_special_tokens=False).ids)


def difference_from_file(files: Files, reference: Any, expected: dict[str, list[int]], as_text: bool) -> str | None:
    """Describe a short text on which tokenizer.json gives other ids than `reference`, whose ids are `expected`."""
    if (saved := _saved_encoder(files, reference, as_text)) is None:
        return None
    if (text := next((text for text, ids in expected.items() if saved(text) != ids), None)) is None:
        return None
    text = _shrunk(text, lambda part: [saved(part)] != ids_of(reference, [part], as_text))
    return f"{text!r:.200} gives {ids_of(reference, [text], as_text)[0]!r:.200}, and by that file {saved(text)!r:.200}"


def _shrunk(text: str, differs: Callable[[str], bool]) -> str:
    """Trim a text from either end for as long as `differs` stays true of it."""
    step = len(text) // 2
    while step:
        shorter = next((part for part in (text[step:], text[:-step]) if part and differs(part)), None)
        text, step = (shorter, min(step, len(shorter) // 2)) if shorter else (text, step // 2)
    return text
