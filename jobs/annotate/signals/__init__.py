from shardmill.formats.dataset import Dataset
from shardmill.jobs.annotate.text_processor import TextProcessor
from shardmill.jobs.options import AnnotateOptions


def signals_processor(dataset: Dataset, options: AnnotateOptions) -> TextProcessor:
    raise NotImplementedError
