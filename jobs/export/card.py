"""The dataset card by which `datasets.load_dataset` opens an export.

Without a card it knows a few names of splits, such as train and test, and takes any other file for `train`. With one,
it keys its cache by the card and not by the files, so the card includes a hash of those.
"""

import re
from typing import Any, TypeAlias

import yaml

from shardmill.base.errors import require
from shardmill.formats.table.digest import hash_json

# A column's type: a dtype of `datasets`, a list with the type of its items, or a dict with those of its fields.
Feature: TypeAlias = "str | list[Feature] | dict[str, Feature]"
_SPLIT_NAME = re.compile(r"\w+(\.\w+)*").fullmatch


def data_files(splits: list[str], ending: str) -> list[dict[str, str]]:
    """The card's list of splits. Raises for a name that `datasets` would refuse."""
    entries = []
    for name in splits:
        require(
            _SPLIT_NAME(name) and name.lower() != "all",
            f"`datasets` cannot load a split named {name!r}. Give it a name of letters, digits and underscores, as in "
            f"--split my_name={name}.",
        )
        loaded_as = "validation" if name == "val" and "validation" not in splits else name
        entries.append({"split": loaded_as, "path": f"{name}-*-of-*.{ending}"})
    return entries


def dataset_card(splits: list[dict[str, str]], hashes: dict[str, str], features: dict[str, Feature]) -> bytes:
    """`splits` are from `data_files`. Files that hold their own schema need no `features`."""
    config: dict[str, Any] = {"config_name": "default", "data_files": splits}
    config["description"] = f"Export {hash_json(hashes)}"
    if features:
        config["features"] = _as_yaml(features)["struct"]
    return yaml.safe_dump({"configs": [config]}).encode()


def _as_yaml(feature: Feature) -> dict[str, Any]:
    if isinstance(feature, dict):
        return {"struct": [{"name": name, **_as_yaml(member)} for name, member in feature.items()]}
    return {"list": _as_yaml(feature[0])} if isinstance(feature, list) else {"dtype": feature}
