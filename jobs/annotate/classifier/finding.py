"""From the value of `--model` to a pinned model. This runs on the driver, which imports no model's library."""

import contextlib
import os
import re

from shardmill.base.errors import DataError, listing, require
from shardmill.base.extras import require_extra
from shardmill.jobs.annotate.classifier.fasttext_file import read_contents
from shardmill.jobs.annotate.classifier.fasttext_model import FastTextClassifier, PlainFastTextClassifier
from shardmill.jobs.annotate.classifier.model import Classifier
from shardmill.jobs.annotate.classifier.transformers_model import TransformersClassifier
from shardmill.jobs.models.files import ModelFile
from shardmill.jobs.models.hub import CONFIG, NotInRepository, Repository
from shardmill.jobs.models.pretrained import read_config
from shardmill.jobs.options import AnnotateOptions
from shardmill.storage.files import Source, is_local, kind_of, locate

_FASTTEXT_ENDINGS = (".bin", ".ftz")
_IS_A_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@[\w./-]+)?", re.ASCII).fullmatch
_IS_OF_PYTORCH = re.compile(r"(pytorch_model|adapter_model|training_args).*").fullmatch
# In a transformers model's folder: hidden files, the model card, and the state that a trainer saves with a checkpoint.
_SHAPES_NO_SCORE = re.compile(r"\..*|.*\.(md|pt|pth)|training_args\.bin|trainer_state\.json").fullmatch


def find_classifier(options: AnnotateOptions) -> Classifier:
    """A file is a fastText model. A folder or a Hub repository holds a transformers model, or one fastText file."""
    assert options.model is not None
    url, given = locate(options.model), os.fspath(options.model)
    if (kind := kind_of(url)) == "folder":
        require(is_local(url), f"{url} is a folder. Name a fastText file in it, or copy it to where every node has it.")
        return _in_folder(url, options)
    if kind is None and _IS_A_HUB_NAME(given) and not given.endswith(_FASTTEXT_ENDINGS):
        return _on_the_hub(Repository.named(given), options)
    require(kind != "other", f"{url} is not a regular file. Save the model to one, which every worker can read.")
    _check_fasttext_command(options)
    return _fasttext(Source.at(url))


def _in_folder(folder: str, options: AnnotateOptions) -> Classifier:
    names = sorted(entry.name for entry in os.scandir(folder) if entry.is_file())
    if "model_type" in (config := read_config(os.path.join(folder, CONFIG))):
        paths = [os.path.join(folder, name) for name in names if not _SHAPES_NO_SCORE(name)]
        return TransformersClassifier.of(folder, None, config, paths, options)
    name = _only_fasttext_file(names, folder, folder)
    _check_fasttext_command(options)
    return _fasttext(Source.at(os.path.join(folder, name)))


def _on_the_hub(repository: Repository, options: AnnotateOptions) -> Classifier:
    with contextlib.suppress(NotInRepository):
        pinned, path = repository.pinned_by_config()
        if "model_type" in (config := read_config(path)):
            return TransformersClassifier.of(pinned.name, pinned.revision, config, [], options)
    pinned, names = repository.pinned_by_listing()
    name = _only_fasttext_file(names, str(repository), f"hf://{repository}")
    _check_fasttext_command(options)
    return _fasttext(Source.at(pinned.download(name)), (pinned, name))


def _only_fasttext_file(names: list[str], model: str, url: str) -> str:
    found = [name for name in names if name.endswith(_FASTTEXT_ENDINGS) and not _IS_OF_PYTORCH(os.path.basename(name))]
    if not found:
        raise DataError(
            f"{model} holds neither a fastText file nor a transformers model, whose {CONFIG} has a model_type. It has "
            f"{listing(names)}. Call any other model from a --map function."
        )
    require(len(found) == 1, f"{model} has several models: {listing(found, 50)}. Name one, as in {url}/{found[0]}.")
    return found[0]


def _check_fasttext_command(options: AnnotateOptions) -> None:
    require_extra("fasttext", "fasttext", "--model with a fastText file")
    require(
        options.max_length is None and options.precision == "auto",
        "--max-length and --precision go with a transformers model. fastText reads all of a text, in float32.",
    )


def _fasttext(source: Source, on_the_hub: tuple[Repository, str] | None = None) -> Classifier:
    (labels, layout), file = read_contents(source), ModelFile.of(source, on_the_hub)
    if layout:
        return PlainFastTextClassifier(labels=labels, file=file, layout=layout)
    return FastTextClassifier(labels=labels, file=file)
