"""What the banks and image sizes of format versions 1 and 2 tell about how they were made.

Those versions recorded little but a description for people, `made_from`, so that has to be read.
"""

import re
from typing import Any

from shardmill.formats.dataset.attachments import Attribute, Bank
from shardmill.formats.images.choice import ANY

_NAMES_FEATURE_FILES = re.compile(r"\.(pt|pth|parquet|npz|npy)( and [\d,]+ more)?$", re.IGNORECASE).search


def described_model(bank: Bank) -> str | None:
    """The model of a bank that records none. None for a bank from files, which in version 1 has no `files` either."""
    return None if bank.files or _NAMES_FEATURE_FILES(bank.made_from) else bank.made_from


def described_settings(sizes: Attribute) -> dict[str, Any]:
    """The settings that an attribute of `annotate --images` has where its `facts` do not name them."""
    return {"upright": sizes.made_from.endswith("--upright"), "image_field": ANY}
