"""PyTorch datasets over shardmill's output, and one resumable order for all of them.

Datasets are map-style and hold paths rather than data, so they work in a plain DataLoader, forked or spawned.
"""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ImportError(
        'shardmill.loaders needs PyTorch. Install it, or run `pip install ".[torch]"` in a clone of shardmill.'
    )

from shardmill.formats.foreign.steps import read_special_tokens
from shardmill.loaders.aspect_buckets import AspectBuckets
from shardmill.loaders.buckets import LengthBuckets
from shardmill.loaders.collators import PadCollator, StepsCollator
from shardmill.loaders.examples import SftExamples
from shardmill.loaders.int32 import TokenStream, load_data
from shardmill.loaders.mixture import Mixture
from shardmill.loaders.packing import Packed
from shardmill.loaders.record_writer import RecordWriter
from shardmill.loaders.records import Records
from shardmill.loaders.resumable import ResumableLoader, ResumableSampler
from shardmill.loaders.schedule import Schedule
from shardmill.loaders.tars import TarImages, TarSamples
from shardmill.loaders.tokens import RandomWindows, TokenDocuments, TokenWindows

__all__ = [
    "AspectBuckets",
    "LengthBuckets",
    "Mixture",
    "Packed",
    "PadCollator",
    "RandomWindows",
    "RecordWriter",
    "Records",
    "ResumableLoader",
    "ResumableSampler",
    "Schedule",
    "SftExamples",
    "StepsCollator",
    "TarImages",
    "TarSamples",
    "TokenDocuments",
    "TokenStream",
    "TokenWindows",
    "load_data",
    "read_special_tokens",
]
