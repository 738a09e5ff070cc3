"""Each command as a function. Imports wait inside them, so that `import shardmill` and `--help` stay quick."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack

from shardmill.formats.errors import require
from shardmill.options import ExportSettings, Inputs, JobOptions, Location, RowOptions
from shardmill.views.summary import Summary

if TYPE_CHECKING:
    from shardmill.jobs.build import Build
    from shardmill.jobs.exchange.layouts import ExportOptions
    from shardmill.jobs.runner import Runner

T = TypeVar("T")
Engine = Literal["auto", "reference"]
ExportFormat = Literal["freqtok", "int32", "npy", "megatron", "llmc", "npz", "steps"]
_THREADS = 8  # for work that waits on storage or hashes


def tokenize(
    inputs: Inputs = (),
    *,
    tokenizer: Location,
    out: Location,
    text_field: str = "text",
    val_ratio: float = 0.02,
    seed: int = 1234,
    eos: bool = True,
    bos: bool = False,
    eos_token: str | None = None,
    special_as_text: bool = False,
    max_tokens: int = 0,
    files: Sequence[Location] = (),
    export: ExportFormat | None = None,
    shuffle: int | None = None,
    context_length: int | None = None,
    engine: Engine = "auto",
    trust_remote_code: bool = False,
    tokenizer_as_saved: bool = False,
    **options: Unpack[RowOptions],
) -> Summary:
    """Tokenize text into a dataset of documents. With `files`, each file is one text and its own split."""
    from shardmill.jobs.documents import Tokenizing
    from shardmill.jobs.exchange.layouts import TOKEN_FORMATS, ExportOptions
    from shardmill.jobs.rows.job import RowJob, Sharing

    _refuse_unknown(options, RowOptions)
    require(export in (None, *TOKEN_FORMATS), f"--export is one of {TOKEN_FORMATS}.")
    require(export or (shuffle, context_length) == (None, None), "--shuffle and --context-length go with --export.")
    require(not (files and _listed(inputs)), "Give either inputs or --files.")
    exporting = export and ExportOptions(format=export, shuffle=shuffle, context_length=context_length)
    if files:
        inputs, options["input_format"] = files, "text"
    prepare = Tokenizing(
        tokenizer=tokenizer,
        text_field=text_field,
        eos=eos,
        bos=bos,
        eos_token=eos_token,
        special_as_text=special_as_text,
        engine=engine,
        trust_remote_code=trust_remote_code,
        tokenizer_as_saved=tokenizer_as_saved,
    )
    sharing = _made(Sharing, options, val_ratio=val_ratio, seed=seed, max_tokens=max_tokens, split_by_stem=bool(files))
    job = RowJob(
        "tokenize", "tokens", *_row_inputs(inputs, options, fields=(text_field,), stream_text=True), sharing, prepare
    )
    return _run(out, options, job.run, exporting)


def sft(
    inputs: Inputs = (),
    *,
    tokenizer: Location,
    out: Location,
    max_length: int,
    val_ratio: float = 0.02,
    seed: int = 1234,
    chat_template: Location | None = None,
    train_on: Literal["all", "last", "each"] = "all",
    template_arg: Mapping[str, Any] | Sequence[str] = (),
    labelled: Literal["refuse", "good", "all"] = "refuse",
    too_long: Literal["drop", "truncate", "error"] = "drop",
    messages_field: str | None = None,
    prompt_field: str | None = None,
    completion_field: str | None = None,
    bos: bool = False,
    eos_token: str | None = None,
    engine: Engine = "auto",
    trust_remote_code: bool = False,
    tokenizer_as_saved: bool = False,
    **options: Unpack[RowOptions],
) -> Summary:
    """Turn chats, or prompts and completions, into examples with loss masks."""
    from shardmill.jobs.rows.job import RowJob, Sharing
    from shardmill.jobs.sft.dialects import Dialects
    from shardmill.jobs.sft.examples import LengthPolicy
    from shardmill.jobs.sft.preparation import FineTuning, parse_template_arguments

    _refuse_unknown(options, RowOptions)
    dialects = Dialects(
        messages_field=messages_field, prompt_field=prompt_field, completion_field=completion_field, labelled=labelled
    )
    prepare = FineTuning(
        tokenizer=tokenizer,
        chat_template=chat_template,
        template_arguments=parse_template_arguments(template_arg),
        dialects=dialects,
        lengths=LengthPolicy(max_length=max_length, too_long=too_long),
        train_on=train_on,
        bos=bos,
        eos_token=eos_token,
        engine=engine,
        trust_remote_code=trust_remote_code,
        tokenizer_as_saved=tokenizer_as_saved,
    )
    sharing = _made(Sharing, options, val_ratio=val_ratio, seed=seed)
    row_inputs = _row_inputs(inputs, options, fields=dialects.fields, other_fields=dialects.other_fields, as_json=True)
    return _run(out, options, RowJob("sft", "sft", *row_inputs, sharing, prepare).run)


def records(
    inputs: Inputs = (),
    *,
    out: Location,
    map: Callable[[dict[str, Any]], dict[str, Any] | None] | str | None = None,
    **options: Unpack[RowOptions],
) -> Summary:
    """Store each row, or what `map` makes of it, as a record. A row for which it gives None is dropped."""
    from shardmill.jobs.records import prepare_records
    from shardmill.jobs.rows.job import RowJob, Sharing
    from shardmill.jobs.user_code import function_named

    _refuse_unknown(options, RowOptions)
    sharing = _made(Sharing, options, val_ratio=0)
    with function_named(map) if isinstance(map, str) else contextlib.nullcontext(map) as function:
        job = RowJob("records", "records", *_row_inputs(inputs, options), sharing, partial(prepare_records, function))
        return _run(out, options, job.run)


def index(
    tars: Location | Sequence[Location], *, out: Location, append: bool = False, **options: Unpack[JobOptions]
) -> Summary:
    """Index WebDataset tars where they lie."""
    from shardmill.jobs.tars.index import index_tars

    _refuse_unknown(options, JobOptions)
    return _run(out, {**options, "append": append}, lambda build: index_tars(build, _listed(tars)))


def bank(
    index: Location,
    files: Location | Sequence[Location],
    *,
    name: str,
    key_field: str | None = None,
    expect_files: int | None = None,
    key_column: str | None = None,
    vector_column: str | None = None,
    root: Location | None = None,
    **options: Unpack[JobOptions],
) -> Summary:
    """Attach vectors from feature files to an index."""
    from shardmill.jobs.tars.attach import bank_job
    from shardmill.jobs.tars.bank import attach_bank
    from shardmill.jobs.tars.features import FeatureReader

    _refuse_unknown(options, JobOptions)
    reader = FeatureReader(key_column, vector_column)
    job = partial(
        attach_bank,
        files=_listed(files),
        name=name,
        key_field=key_field,
        expect_files=expect_files,
        reader=reader,
        root=root,
    )
    return _run(index, options, job, job_name=bank_job(name))


def embed(
    index: Location,
    *,
    model: Location,
    name: str,
    dtype: Literal["float32", "float16"] = "float32",
    batch_size: int = 32,
    trust_remote_code: bool = False,
    root: Location | None = None,
    **options: Unpack[JobOptions],
) -> Summary:
    """Compute a bank with a Hugging Face vision or CLIP-style model."""
    from shardmill.jobs.tars.attach import bank_job
    from shardmill.jobs.tars.embed import embed_images

    _refuse_unknown(options, JobOptions)
    return _run(
        index,
        options,
        lambda build: embed_images(build, model, name, dtype, batch_size, trust_remote_code, root),
        job_name=bank_job(name),
    )


def export(path: Location, *, format: ExportFormat, out: Location, **options: Unpack[ExportSettings]) -> Summary:
    """Write a dataset in another tool's format."""
    from shardmill.formats.dataset import Dataset
    from shardmill.formats.folder import Folder
    from shardmill.formats.storage import locate
    from shardmill.jobs.build import Mode
    from shardmill.jobs.exchange.export import export_dataset
    from shardmill.jobs.exchange.layouts import ExportOptions

    _refuse_unknown(options, ExportSettings)
    settings, folder = _made(ExportOptions, options, format=format), Folder(locate(out))
    with _runner(options) as runner:
        outcome = export_dataset(Dataset.open(path), folder, settings, runner, _made(Mode, options))
    return Summary(folder.url, **vars(outcome))


def import_(
    path: Location,
    *,
    format: Literal["freqtok", "int32", "npy", "megatron", "steps", "swift"],
    out: Location,
    tokenizer: Location | None = None,
    vocab_size: int | None = None,
    trust_remote_code: bool = False,
    **options: Unpack[JobOptions],
) -> Summary:
    """Turn another tool's files into a dataset. Appending to it and mixing it need `tokenizer`."""
    from shardmill.formats.storage import locate
    from shardmill.jobs.exchange.imports import import_dataset
    from shardmill.jobs.tokenizer.loading import LoadedTokenizer

    _refuse_unknown(options, JobOptions)
    load = None if tokenizer is None else partial(LoadedTokenizer, tokenizer, trust_remote_code)
    return _run(out, options, lambda build: import_dataset(build, locate(path), format, load, vocab_size))


def info(path: Location, *, html: Location | None = None, losses: bool = False) -> Summary:
    """Describe a dataset, or how far an unfinished one is. `html` also writes a page; `losses` lists them all."""
    from shardmill.views.describe import inspect

    summary = inspect(path, losses)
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
) -> str:
    """One row as text: by number, by a token's offset in the split's stream, or by a tar sample's key.

    A range or a slice of numbers gives several.
    """
    from shardmill.views.rows import show_row

    return show_row(path, number, token, key, split, root, colour)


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
    from shardmill.jobs.runner import InlineRunner
    from shardmill.jobs.verify import verify_dataset

    runner = (
        open_runner(address, workers) if address else InlineRunner(_THREADS if workers is None else max(workers, 1))
    )
    with contextlib.closing(runner):
        return verify_dataset(Dataset.open(path), runner, root, quiet)


def pull(url: Location, out: Location, *, overwrite: bool = False, quiet: bool = False) -> Summary:
    """Make a verified local copy of a dataset. Running it again resumes."""
    from shardmill.formats.dataset import Dataset
    from shardmill.formats.storage import is_local, locate
    from shardmill.jobs.pull import pull_dataset
    from shardmill.jobs.runner import InlineRunner

    require(is_local(locate(out)), "pull copies into a local folder.")
    job = partial(pull_dataset, remote=Dataset.open(url))
    return _summary(_build(out, {"overwrite": overwrite, "quiet": quiet}, InlineRunner(_THREADS), job))


def prune(path: Location, names: str | Sequence[str] = (), *, quiet: bool = False) -> Summary:
    """Drop the banks of these names. With no name, delete superseded files and all unfinished work."""
    from shardmill.jobs.prune import JOB, prune_dataset
    from shardmill.jobs.runner import InlineRunner

    job = partial(prune_dataset, names=_listed(names))
    return _summary(_build(path, {"quiet": quiet}, InlineRunner(), job, JOB))


def submit(
    arguments: Sequence[str], *, address: str, runtime_env: Location | None = None, wait: bool = True
) -> tuple[str, int | None]:
    """Send a command line through the Ray Jobs API. Gives the job's id and, after waiting, its exit status."""
    from shardmill.cluster.submit import Submission, read_runtime_env

    submission = Submission(address, arguments, read_runtime_env(runtime_env))
    return submission.job_id, submission.follow() if wait else None


def _listed(inputs: Inputs) -> list[Any]:
    from shardmill.jobs.inputs.hub import is_hub_object

    if isinstance(inputs, str | os.PathLike) or is_hub_object(inputs):
        return [inputs]
    return list(inputs)


def _refuse_unknown(options: Mapping[str, object], known: type) -> None:
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")


def _made(kind: type[T], options: Mapping[str, Any], **given: Any) -> T:
    """A dataclass from those options that are its fields."""
    names = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: options[name] for name in names if options.get(name) is not None}, **given)


def _row_inputs(inputs: Inputs, options: RowOptions, **reading: Any) -> tuple[Any, Any]:
    from shardmill.jobs.inputs.rows import Reading
    from shardmill.jobs.inputs.selection import Selection

    return _made(Selection, options, inputs=_listed(inputs)), _made(Reading, options, **reading)


@contextlib.contextmanager
def _runner(options: Mapping[str, Any]) -> Iterator["Runner"]:
    from shardmill.cluster.connect import open_runner

    with contextlib.closing(open_runner(options.get("address"), options.get("workers"))) as runner:
        yield runner


def _build(
    out: Location,
    options: Mapping[str, Any],
    runner: "Runner",
    job: Callable[["Build"], None],
    job_name: str | None = None,
) -> "Build":
    from shardmill.formats.folder import Folder
    from shardmill.formats.storage import locate
    from shardmill.formats.work import DATASET_JOB
    from shardmill.jobs.build import Build, Mode

    with Build(Folder(locate(out)), runner, _made(Mode, options), job_name or DATASET_JOB) as build:
        job(build)
    return build


def _run(
    out: Location,
    options: Mapping[str, Any],
    job: Callable[["Build"], None],
    export: "ExportOptions | None" = None,
    job_name: str | None = None,
) -> Summary:
    from shardmill.jobs.exchange.export import export_in_place

    with _runner(options) as runner:
        build = _build(out, options, runner, job, job_name)
        export_in_place(build, export)
    return _summary(build)


def _summary(build: "Build") -> Summary:
    from shardmill.formats.dataset import Dataset
    from shardmill.jobs.sft.notes import warnings_of
    from shardmill.views.describe import describe

    facts = {} if build.outcome.status == "planned" else describe(Dataset.open(build.folder.url))
    build.outcome.remarks += warnings_of(facts["ledger"]["notes"] if facts else {})
    return Summary(build.folder.url, **vars(build.outcome), **facts)
