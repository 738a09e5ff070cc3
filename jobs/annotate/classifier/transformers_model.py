"""A transformers model for sequence classification or regression, as a `Classifier`."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from shardmill.base.arrays import Array, ranges
from shardmill.base.errors import DataError, listing, require
from shardmill.base.extras import require_extra
from shardmill.base.heartbeat import heartbeat
from shardmill.formats.table.digest import hash_json
from shardmill.jobs.annotate.classifier.batching import Batcher, Encoded, Padding, as_arrays, encode
from shardmill.jobs.annotate.classifier.model import Classifier, Predictions
from shardmill.jobs.models.files import ModelFile
from shardmill.jobs.models.pretrained import Pretrained, helper_threads
from shardmill.jobs.options import AnnotateOptions
from shardmill.storage.files import Source

_AUTO_CLASS = "AutoModelForSequenceClassification"
_USUAL_LENGTH, _NO_LIMIT = 512, 1 << 30  # tokens. A tokenizer that knows no limit states a huge one
_TEXTS_AT_ONCE = 32  # for the tokenizer
_TRIAL_TEXT = "The mill turns all night."
_MOST_ROUNDING = 1e-4  # how far two float32 runs on one text may differ, as a share of its largest logit


class _Loaded(NamedTuple):
    model: Any
    tokenizer: Any
    batcher: Batcher


@dataclass(kw_only=True)
class TransformersClassifier(Classifier, Pretrained):
    """Gives a regressor's raw values, a sigmoid of each label of a multi-label head, and else a softmax."""

    files: list[ModelFile]  # of a folder. A model on the Hub is known by its commit
    is_multi_label: bool
    max_length: int | None  # unless it is the model's own

    @classmethod
    def of(
        cls, name: str, revision: str | None, config: dict[str, Any], paths: list[str], options: AnnotateOptions
    ) -> "TransformersClassifier":
        """From the model's config.json and the files of its folder. Raises if it is another kind of model."""
        require_extra("torch", "torch", "--model with a transformers model")
        _require_a_sequence_classifier(name, config, options.trust_remote_code)
        names = config.get("id2label") or {}
        count = len(names) or config.get("num_labels", 2)
        is_multi_label = config.get("problem_type") == "multi_label_classification"
        return cls(
            name=name,
            revision=revision,
            trust_remote_code=options.trust_remote_code,
            precision=options.precision,
            labels=[str(names.get(str(number), f"LABEL_{number}")) for number in range(count)],
            is_regressor=config.get("problem_type") == "regression" or (count == 1 and not is_multi_label),
            is_multi_label=is_multi_label,
            files=[ModelFile.of(Source.at(path)) for path in paths],
            max_length=options.max_length,
        )

    def identity(self) -> dict[str, object]:
        weights = self.revision or hash_json({os.path.basename(file.source.url): file.sha256 for file in self.files})
        return {"weights": weights, "max_length": self.max_length, "precision": self.precision}

    def try_out(self) -> None:
        """Load the model and run it once. Raises if it cannot score texts."""
        self.predict([_TRIAL_TEXT], None)

    def predict(self, texts: list[str], label: int | None) -> Predictions:
        logits, is_read, is_truncated = self._logits(texts)
        if not np.isfinite(logits).all():
            raise DataError(
                f"The model {self} gives NaN or infinity. If half precision is the cause, pass --precision float32."
            )
        labels = logits.argmax(1) if label is None else np.full(len(texts), label)
        scores = self._scores(logits)[np.arange(len(texts)), labels]
        return Predictions(np.where(is_read, labels, -1), scores, is_truncated, self._loaded.batcher.max_length)

    def _scores(self, logits: Array) -> Array:
        if self.is_regressor:
            return logits
        log_total = np.logaddexp(logits, 0) if self.is_multi_label else np.logaddexp.reduce(logits, 1, keepdims=True)
        return np.asarray(np.exp(logits - log_total))

    def _logits(self, texts: list[str]) -> tuple[Array, Array, Array]:
        """Each text's logits, whether it has any token, and whether it was truncated.

        Threads tokenize ahead of the model, and its outputs stay on the device until the end, so a GPU never waits.
        """
        import torch

        model, tokenizer, batcher = self._loaded
        is_truncated: list[bool] = []
        numbers, outputs = [], []

        def noting_truncation(row: Encoded) -> Encoded:
            is_truncated.append(row.is_truncated)
            return row

        groups = [texts[start:stop] for start, stop in ranges(0, len(texts), _TEXTS_AT_ONCE)]
        with ThreadPoolExecutor(helper_threads(self.is_on_a_gpu)) as threads, self._at_its_precision():
            encoded = threads.map(partial(encode, tokenizer, max_length=batcher.max_length), groups)
            for batch in batcher.batches(noting_truncation(row) for group in encoded for row in group):
                numbers += batch.numbers
                outputs.append(self._run(model, batch.arrays)[: len(batch.numbers)])
                heartbeat.beat()
        logits, is_read = np.zeros((len(texts), len(self.labels))), np.zeros(len(texts), bool)
        if outputs:
            logits[numbers], is_read[numbers] = torch.cat(outputs).cpu().numpy(), True
        return logits, is_read, np.array(is_truncated, bool)

    def _run(self, model: Any, arrays: dict[str, Array]) -> Any:
        import torch

        with torch.inference_mode():
            output = model(**{name: self._on_the_device(array) for name, array in arrays.items()}, return_dict=True)
            return output["logits"].float()

    @cached_property
    def _loaded(self) -> _Loaded:
        import transformers

        for file in self.files:
            file.local_path()
        with self._loading():
            model, missing = self._load(getattr(transformers, _AUTO_CLASS))
            if missing:
                raise DataError(
                    f"The checkpoint of {self.name} lacks {listing(missing, 4)}, so its scores would be random. Name a "
                    "model that has been fine-tuned to classify or rate texts."
                )
            model.config.use_cache = False
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, **self._from_the_hub)
            self._require_its_own_tokenizer(model, tokenizer)
            batcher = Batcher(
                # One core is at its full rate with a few hundred tokens, and a GPU needs thousands.
                batch_tokens=8192 if self.is_on_a_gpu else 256,
                least_step=32 if self.is_on_a_gpu else 8,
                max_length=self._length_for(model, tokenizer),
                padding=self._harmless_padding(model, tokenizer),
                eos_id=tokenizer.eos_token_id,
            )
        return _Loaded(model, tokenizer, batcher)

    def _require_its_own_tokenizer(self, model: Any, tokenizer: Any) -> None:
        """Where a tokenizer's files are missing, transformers makes one that has only special tokens."""
        rows = getattr(model.config, "vocab_size", None) or tokenizer.vocab_size
        if not len(tokenizer.all_special_ids) + 1 < tokenizer.vocab_size <= rows:
            raise DataError(
                f"The tokenizer of {self.name} is missing, or is another model's: it has {tokenizer.vocab_size:,} "
                f"tokens, and the model {rows:,}. Save the right one beside the model, with `save_pretrained`."
            )

    def _length_for(self, model: Any, tokenizer: Any) -> int:
        """The most tokens of a text that the model is given."""
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or _NO_LIMIT
        table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
        if (padding_position := getattr(table, "padding_idx", None)) is not None:  # RoBERTa's positions begin after it
            positions -= padding_position + 1
        limit = int(min(positions if positions > 0 else _NO_LIMIT, tokenizer.model_max_length))
        if self.max_length is None:
            return limit if limit < _NO_LIMIT else _USUAL_LENGTH
        least = tokenizer.num_special_tokens_to_add() + 1
        require(least <= self.max_length <= limit, f"For {self.name}, --max-length is from {least} to {limit:,}.")
        return self.max_length

    def _harmless_padding(self, model: Any, tokenizer: Any) -> Padding | None:
        """The padding that leaves a text's logits as they are, found by trying it.

        A tokenizer's own settings do not tell. GPT-2's may pad on the left, which moves its positions; XLNet reads its
        last position; FNet has no attention mask; and a decoder without a pad token in its config refuses any batch.
        """
        [row] = encode(tokenizer, [_TRIAL_TEXT], _USUAL_LENGTH)
        alone = self._run(model, as_arrays([row], len(row.ids), None))
        if alone.shape != (1, len(self.labels)):
            raise DataError(
                f"{self.name} gives one text logits of the shape {list(alone.shape)}, not one for each label."
            )
        in_config = getattr(model.config.get_text_config(), "pad_token_id", None)
        if (token := tokenizer.pad_token_id if in_config is None else in_config) is None or token < 0:
            return None
        for padding in (Padding("right", token), Padding("left", token)):
            with contextlib.suppress(ValueError):
                padded = self._run(model, as_arrays([row, row], len(row.ids) + 8, padding))
                if (padded - alone).abs().max() <= _MOST_ROUNDING * alone.abs().max():
                    return padding
        return None


def _require_a_sequence_classifier(name: str, config: dict[str, Any], trust_remote_code: bool) -> None:
    """The weights do not always tell: those of a token classifier fit the head of a sequence classifier."""
    if _AUTO_CLASS in (config.get("auto_map") or {}):
        require(trust_remote_code, f"The model {name} comes with code. Read that, and then pass --trust-remote-code.")
    elif (classes := config.get("architectures")) and not any("SequenceClassification" in each for each in classes):
        raise DataError(
            f"The model {name} is a {classes[0]}, which has no trained head to classify or rate a text. Name a model "
            "for sequence classification, or call this one from a --map function."
        )
