"""`annotate` on the rows' own text: quality signals, the language, a classifier's score, or a user's function.

Each of those is a `TextProcessor`, and a command may name several. They read the rows one after the other, since
decoding costs little beside any of them, and are committed together.
"""

from shardmill.base.errors import require
from shardmill.jobs.annotate.text_processor import TextProcessor
from shardmill.jobs.attach.attaching import dataset_to_attach_to
from shardmill.jobs.attach.columns import attach_together
from shardmill.jobs.frame.build import Build
from shardmill.jobs.functions.user_code import function_given
from shardmill.jobs.options import AnnotateOptions


def annotate_from_text(build: Build, options: AnnotateOptions) -> None:
    dataset = dataset_to_attach_to(build, "tokens", "sft", "records")
    processors: list[TextProcessor] = []
    with function_given(options.map) as function:
        # Each module is imported only if it is wanted, since some bring numba or a model's library.
        if options.signals:
            from shardmill.jobs.annotate.signals import signals_processor

            processors.append(signals_processor(dataset, options))
        if options.language:
            from shardmill.jobs.annotate.language import language_processor

            processors.append(language_processor(dataset, options))
        if options.model is not None:
            from shardmill.jobs.annotate.classifier import classifier_processor

            processors.append(classifier_processor(dataset, options))
        if function:
            from shardmill.jobs.annotate.mapping import map_processor

            processors.append(map_processor(build, dataset, options, function))
        names = [name.lower() for processor in processors for name in processor.attributes]
        twice = next((name for name in names if names.count(name) > 1), None)
        require(twice is None, f"This command would make two attributes named {twice!r}. Give one another name.")
        attach_together([processor.computation(build, dataset) for processor in processors])
