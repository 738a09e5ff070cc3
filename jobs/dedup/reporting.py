"""What `dedup` tells its user: warnings before the work, a dry run's estimate, and the summary."""

from shardmill.formats.dataset.attachments import Attribute
from shardmill.jobs.attach.columns import plan_reading
from shardmill.jobs.attach.marks import count_marked, describe_marked
from shardmill.jobs.dedup import near_duplicates
from shardmill.jobs.dedup.groups import HASHED, Groups
from shardmill.jobs.dedup.marks import WrittenMarks
from shardmill.jobs.dedup.minhash import Banding
from shardmill.jobs.dedup.participants import ComparedSplit, Participant, has_text
from shardmill.jobs.dedup.signatures import signature_columns
from shardmill.jobs.options import DedupOptions
from shardmill.jobs.stored.tokens import TokenReader
from shardmill.jobs.text.token_text import TokenText

# For a dry run's estimate, in bytes for each row.
_VALUE_BYTES, _SORT_KEY_BYTES, _MARKED_ROW_BYTES = 11, 24, 130


def warn_of_lost_text(participants: list[Participant]) -> None:
    """Say where the ids do not hold the text, so that some duplicates may go unmarked."""
    lead = participants[0].build
    if not has_text(participants[0].dataset):
        lead.warn("There is no tokenizer.json to decode the ids, so each id counts as a word.")
    if len({participant.dataset.vocabulary.identity for participant in participants}) > 1:
        for participant in participants:
            if not TokenText.of(participant.dataset).is_lossless:
                lead.warn(
                    f"The tokenizer of {participant.build.folder.url} may drop accents or characters. Where it "
                    "has, a row is not recognised in a dataset with another tokenizer."
                )


def end_dry_run(participants: list[Participant], options: DedupOptions) -> None:
    """Estimate the disk that the job needs for good, and while it runs."""
    lead = participants[0].build
    datasets = [participant.dataset for participant in participants]
    readers = [TokenReader(dataset, split) for dataset in datasets for split in dataset.manifest.splits]
    units, plan = plan_reading([(reader, reader.units()) for reader in readers])
    rows = sum(len(reader.split) for reader in readers)
    schema = signature_columns(participants[0].dataset, options.exact)
    signature_bytes = sum(column.type.itemsize for column in schema.values())
    least = HASHED.itemsize + (2 * (signature_bytes + _SORT_KEY_BYTES) if options.prefer else 0)
    most = least + _MARKED_ROW_BYTES
    if not options.exact:
        least += near_duplicates.BAND.itemsize * Banding.for_threshold(options.threshold).bands
        most += near_duplicates.BUDGET_BYTES_FOR_A_ROW
    estimates = {
        "estimated_output_bytes": rows * (signature_bytes + _VALUE_BYTES),
        "estimated_working_bytes": rows * least,
        "most_working_bytes": rows * most,
    }
    lead.planned(units, plan | estimates)


def report(
    participants: list[Participant],
    options: DedupOptions,
    parts: list[ComparedSplit],
    marks: list[Attribute],
    written: list[WrittenMarks],
    groups: Groups,
) -> None:
    """Put the counts of marked rows, and what the user should know about them, into the summary."""
    lead = participants[0].build
    remarks, rows_name = lead.outcome.remarks, participants[0].dataset.manifest.traits.rows_name
    urls = [participant.build.folder.url for participant in participants]
    for url, attribute in zip(urls, marks, strict=True):
        remarks.append(f"Marked as duplicates in {url}: {describe_marked(attribute)} {rows_name}.")
    is_an_extension = any(part.settled for part in parts)
    remarks.append(
        f"{'Among the new rows' if is_an_extension else 'Of those'}, {groups.new_copies:,} are copies of another "
        f"row, and {groups.new_near_duplicates:,} resemble one."
    )
    if is_an_extension and options.prefer:
        remarks.append("The rows that were kept before stay kept. With --overwrite, --prefer chooses among all.")
    for url, participant, own in zip(urls, participants, written, strict=True):
        if count := participant.with_unknown_tokens:
            remarks.append(
                f"In {url}, the tokenizer has lost some text of {count:,} {rows_name}. Those are marked only as "
                "near duplicates, and only if it has lost little."
            )
        for split in own.values.keys() - {"train"}:
            if count := sum(own.counts[split, n] for n, part in enumerate(parts) if part.split == "train"):
                remarks.append(
                    f"In {url}, {count:,} {split} {rows_name} duplicate training rows that came before them. To "
                    f'leave them out, run `select --split {split} --where "not {options.attribute}"`.'
                )
    marked = {url: count_marked(attribute) for url, attribute in zip(urls, marks, strict=True)}
    lead.outcome.findings = {"marked": marked, "exact": groups.new_copies, "near": groups.new_near_duplicates}
