"""`annotate --model`: the score that a fastText or transformers model gives each text."""

from shardmill.jobs.annotate.classifier.processor import classifier_processor

__all__ = ["classifier_processor"]
