"""Each command as a function. Imports wait inside them, so that `import shardmill` and `--help` stay quick."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import ParamSpec, TypeVar

from shardmill.base.errors import require
from shardmill.jobs.frame.mode import Mode
from shardmill.jobs.options import (
    AnnotateOptions,
    BankOptions,
    DecontaminateOptions,
    DedupOptions,
    EmbedOptions,
    ExportOptions,
    ImportOptions,
    IndexOptions,
    JobOptions,
    RecordsOptions,
    SelectOptions,
    SftOptions,
    TokenizeOptions,
    as_list,
)
from shardmill.running import run_here, run_job, run_job_on_several, runner_for
from shardmill.storage.location import Location
from shardmill.views.summary import Summary

_THREADS = 8  # for work that waits on storage or hashes
Arguments = ParamSpec("Arguments")
Options = TypeVar("Options", bound=JobOptions)
_NONE_MEANS_DEFAULT = ("max_samples", "encoding", "skip_lines", "shard_tokens")  # released programs may pass it


def takes(kind: Callable[Arguments, Options]) -> Callable[[Callable[[Options], Summary]], Callable[Arguments, Summary]]:
    """Give a function of one options object that object's fields as its arguments, for editors and `help` too."""

    def decorate(function: Callable[[Options], Summary]) -> Callable[Arguments, Summary]:
        @functools.wraps(function, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
        def call(*positional: Arguments.args, **named: Arguments.kwargs) -> Summary:
            for name in _NONE_MEANS_DEFAULT:
                if name in named and named[name] is None:
                    del named[name]
            return function(kind(*positional, **named))

        call.__signature__ = inspect.signature(kind).replace(return_annotation=Summary)  # type: ignore[attr-defined]
        return call

    return decorate


@takes(TokenizeOptions)
def tokenize(options: TokenizeOptions) -> Summary:
    """Tokenize text into a dataset of documents. With `files`, each file is one text and its own split."""
    from shardmill.jobs.export.layouts import ExportSettings
    from shardmill.jobs.functions.user_code import function_given
    from shardmill.jobs.tokenize import tokenize_job

    export = None
    if options.export:
        export = ExportSettings(format=options.export, shuffle=options.shuffle, context_length=options.context_length)
    with function_given(options.map) as function:
        return run_job(tokenize_job(options, function).run, options.out, options, export)


@takes(SftOptions)
def sft(options: SftOptions) -> Summary:
    """Turn chats, or prompts and completions, into examples with loss masks."""
    from shardmill.jobs.functions.user_code import function_given
    from shardmill.jobs.sft.job import sft_job

    with function_given(options.map) as function:
        return run_job(sft_job(options, function).run, options.out, options)


@takes(RecordsOptions)
def records(options: RecordsOptions) -> Summary:
    """Store each row, or what `map` makes of it, as a record. A row for which it gives None is dropped."""
    from shardmill.jobs.functions.user_code import function_given
    from shardmill.jobs.records import records_job

    with function_given(options.map) as function:
        return run_job(records_job(options, function).run, options.out, options)


@takes(IndexOptions)
def index(options: IndexOptions) -> Summary:
    """Index WebDataset tars where they lie."""
    from shardmill.jobs.index.job import index_tars

    return run_job(partial(index_tars, options=options), options.out, options)


@takes(BankOptions)
def bank(options: BankOptions) -> Summary:
    """Attach vectors from feature files to an index."""
    from shardmill.jobs.attach.attaching import job_attaching
    from shardmill.jobs.bank.job import attach_bank

    return run_job(partial(attach_bank, options=options), options.index, options, job_name=job_attaching(options.name))


@takes(EmbedOptions)
def embed(options: EmbedOptions) -> Summary:
    """Compute a bank with a Hugging Face vision or CLIP-style model."""
    from shardmill.jobs.attach.attaching import job_attaching
    from shardmill.jobs.embed.job import embed_images

    return run_job(partial(embed_images, options=options), options.index, options, job_name=job_attaching(options.name))


@takes(AnnotateOptions)
def annotate(options: AnnotateOptions) -> Summary:
    """Store attributes: from other files, joined by a key, or from the members and images of an index's samples."""
    from shardmill.formats.images.sizes import WIDTH
    from shardmill.jobs.annotate.from_files import annotate_from_files
    from shardmill.jobs.annotate.members import annotate_from_members
    from shardmill.jobs.attach.attaching import job_attaching
    from shardmill.jobs.rows.kept import parse_keep

    first_name = min(parse_keep(options.keep), default=WIDTH)
    job = partial(annotate_from_files if options.joins_files else annotate_from_members, options=options)
    return run_job(job, options.path, options, job_name=job_attaching(first_name))


@takes(DedupOptions)
def dedup(options: DedupOptions) -> Summary:
    """Mark exact and near duplicates with an attribute. Of several datasets, the earlier one wins."""
    from shardmill.jobs.attach.attaching import job_attaching
    from shardmill.jobs.dedup.job import dedup_datasets

    job = partial(dedup_datasets, options=options)
    return run_job_on_several(job, as_list(options.paths), options, job_attaching(options.name))


@takes(DecontaminateOptions)
def decontaminate(options: DecontaminateOptions) -> Summary:
    """Mark the rows that hold a test item with an attribute, in one dataset or in several."""
    from shardmill.jobs.attach.attaching import job_attaching
    from shardmill.jobs.decontaminate.job import decontaminate_datasets

    job = partial(decontaminate_datasets, options=options)
    return run_job_on_several(job, as_list(options.path), options, job_attaching(options.name))


@takes(SelectOptions)
def select(options: SelectOptions) -> Summary:
    """Name some rows of a split, so that they can be used as a split. Nothing is copied."""
    from shardmill.jobs.attach.attaching import job_attaching
    from shardmill.jobs.select.job import select_rows

    return run_job(partial(select_rows, options=options), options.path, options, job_name=job_attaching(options.name))


@takes(ExportOptions)
def export(options: ExportOptions) -> Summary:
    """Write a dataset in another tool's format."""
    from shardmill.formats.dataset import Dataset
    from shardmill.jobs.export.job import export_dataset, report_contents
    from shardmill.jobs.export.layouts import ExportSettings
    from shardmill.storage.files import locate
    from shardmill.storage.folder import Folder

    settings, folder, dataset = ExportSettings.of(options), Folder(locate(options.out)), Dataset.open(options.path)
    with runner_for(options) as runner:
        outcome = export_dataset(dataset, folder, settings, runner, options.mode)
    report_contents(outcome, dataset, settings)
    return Summary(folder.url, **vars(outcome))


@takes(ImportOptions)
def import_(options: ImportOptions) -> Summary:
    """Turn another tool's files into a dataset. Appending to it and mixing it need `tokenizer`."""
    from shardmill.jobs.import_ import import_dataset

    return run_job(partial(import_dataset, options=options), options.out, options)


def info(path: Location, *, html: Location | None = None, losses: bool = False) -> Summary:
    """Describe a dataset, or how far an unfinished one is. `html` also writes a page; `losses` lists them all."""
    from shardmill.views.describe import inspect as describe_folder

    summary = describe_folder(path, losses)
    if html is not None:
        from shardmill.views.page import write_page

        write_page(summary, html)
    return summary


def show(
    path: Location,
    number: int | range | slice | None = None,
    *,
    token: int | None = None,
    key: str | None = None,
    split: str | None = None,
    root: Location | None = None,
    colour: bool = False,
    save: Location | None = None,
) -> str:
    """One row as text: by number, by a token's offset in the split's stream, or by a tar sample's key.

    A range or a slice of numbers gives several. `save` also writes a tar sample's image to that file, as it is stored.
    """
    from shardmill.views.show import show_rows

    return show_rows(path, number, token=token, key=key, split=split, root=root, colour=colour, save=save)


def verify(
    path: Location,
    *,
    root: Location | None = None,
    address: str | None = None,
    workers: int | None = None,
    quiet: bool = False,
) -> str:
    """Check every hash, size, boundary and id, on threads here or on the cluster at `address`. Raises `DataError`."""
    from shardmill.cluster.connect import open_runner
    from shardmill.formats.dataset import Dataset
    from shardmill.jobs.frame.runner import InlineRunner
    from shardmill.jobs.verify import verify_dataset

    threads = _THREADS if workers is None else max(workers, 1)
    runner = open_runner(address, workers) if address else InlineRunner(threads)
    with contextlib.closing(runner):
        return verify_dataset(Dataset.open(path), runner, root, quiet)


def pull(url: Location, out: Location, *, overwrite: bool = False, quiet: bool = False) -> Summary:
    """Make a verified local copy of a dataset. Running it again resumes."""
    from shardmill.formats.dataset import Dataset
    from shardmill.jobs.pull import pull_dataset
    from shardmill.storage.files import is_local, locate

    require(is_local(locate(out)), "pull copies into a local folder.")
    job = partial(pull_dataset, remote=Dataset.open(url))
    return run_here(job, out, Mode(overwrite=overwrite, quiet=quiet), _THREADS)


def prune(path: Location, names: str | Sequence[str] = (), *, quiet: bool = False) -> Summary:
    """Drop the attachments of these names. With no name, delete superseded files and all unfinished work."""
    from shardmill.jobs.prune import JOB, prune_dataset

    job = partial(prune_dataset, names=as_list(names))
    return run_here(job, path, Mode(quiet=quiet), job_name=JOB)


def submit(
    arguments: Sequence[str], *, address: str, runtime_env: Location | None = None, wait: bool = True
) -> tuple[str, int | None]:
    """Send a command line through the Ray Jobs API. Gives the job's id and, after waiting, its exit status."""
    from shardmill.cluster.submit import Submission, read_runtime_env

    submission = Submission(address, arguments, read_runtime_env(runtime_env))
    status = submission.follow() if wait else None
    return submission.job_id, status
