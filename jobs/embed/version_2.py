"""Reading the settings of a bank that `embed` made in format version 1 or 2.

Such a bank records its model's weights and its image settings only in a hash. The few possible settings are therefore
tried, and the hash confirms one of them or none.
"""

from itertools import product

from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import Bank
from shardmill.formats.images.choice import ANY
from shardmill.formats.images.decoding import WHITE
from shardmill.formats.images.settings import ImageSettings
from shardmill.formats.table.digest import hash_json
from shardmill.jobs.embed.encoder import Encoder
from shardmill.jobs.options import EmbedOptions


def settings_in_version_2(
    bank: Bank, dataset: Dataset, encoder: Encoder, options: EmbedOptions
) -> ImageSettings | None:
    """The settings with which this command has made an earlier bank. None if another command has made it."""
    model, rows = [encoder.name, encoder.version, options.dtype], dataset.manifest.fingerprint
    for upright, colour in product((False, True), (None, WHITE)):
        possible = ImageSettings(upright=upright, background=colour, image_field=ANY)
        settings = possible.with_arguments(options.upright, options.background, options.image_field)
        flags = {
            "unmasked": encoder.is_unmasked,
            "upright": settings.upright,
            "background": settings.background,
            "precision": None if options.precision == "auto" else options.precision,
        }
        given = [[name, value] for name, value in flags.items() if value]
        is_of_version_2 = bank.command == hash_json([*model, *given])
        is_of_version_1 = bank.request == hash_json([rows, ["embed", rows, *model, options.batch_size, *given]])
        if (is_of_version_1 or is_of_version_2) and settings.image_field == ANY:
            return settings
    return None
