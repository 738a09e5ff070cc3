"""Recognising the command of an attachment from format version 1 or 2, which stored no named options.

For some attachments the options can be read from the description. For the others the job computes the attachment
again, and may replace it only if every old row keeps its value.
"""

import re
from typing import Any

from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import Attachment, Attribute, Bank, Selection, SelectionRule
from shardmill.formats.images.settings import settings_of_sizes
from shardmill.formats.table.digest import hash_json

_OF_A_MEMBER = "annotate --keep "
_DESCRIBED_RULE = re.compile(
    r"(?P<among>.+?)( where (?P<where>.+?))?(, a fraction of (?P<fraction>[-+.e0-9]+)( with seed (?P<seed>-?[0-9]+))?)?"
).fullmatch


def rule_of(selection: Selection) -> SelectionRule | None:
    """A selection's rule. Version 2 stored only a description, which counts if the command's hash confirms it."""
    if selection.rule or not (found := _DESCRIBED_RULE(selection.made_from)):
        return selection.rule
    where, among = found["where"], found["among"]
    fraction, seed = float(found["fraction"] or 1), int(found["seed"] or 0)
    is_confirmed = hash_json([where, among, fraction, seed]) == selection.command
    return SelectionRule(where, among, fraction, seed, draws_by_ids=True) if is_confirmed else None


def options_of_rule(rule: SelectionRule) -> dict[str, Any]:
    """The named options of the `select` that has this rule, in any version."""
    budget = {"max_tokens": rule.max_tokens, "best": rule.best, "per": list(rule.per)}
    choice = {"where": rule.where, "split": rule.among, "fraction": rule.fraction, "seed": rule.seed}
    return choice | budget | {"repeats": rule.repeats}


def recover_options(stored: Attachment) -> dict[str, Any]:
    """The named options of an earlier attachment's command, or none if its description does not give them."""
    if isinstance(stored, Selection) and (rule := rule_of(stored)):
        return {"command": "select", **options_of_rule(rule)}
    if isinstance(stored, Attribute) and (settings := settings_of_sizes(stored)):
        return {"command": "annotate --images", "upright": settings.upright, "image_field": settings.image_field}
    if isinstance(stored, Attribute) and stored.made_from.startswith(_OF_A_MEMBER):
        as_text = {} if stored.type == "string" else {"as_text": False}  # strings are the same either way
        return {"command": "annotate --keep", "field": stored.made_from.removeprefix(_OF_A_MEMBER), **as_text}
    return {}


def covers_all_rows(dataset: Dataset, stored: Attachment) -> bool:
    """Whether nothing that an attachment was made from has grown since."""
    manifest = dataset.manifest
    if isinstance(stored, Selection):
        return stored.covers == manifest.splits[stored.split].rows and not manifest.changed_since(stored)
    if isinstance(stored, Bank):
        return stored.rows.rows == manifest.splits["train"].counts["members"]
    assert isinstance(stored, Attribute)
    return sum(table.rows for table in stored.splits.values()) == manifest.rows
