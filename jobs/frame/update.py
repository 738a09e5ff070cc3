"""Making or extending a dataset's rows: what a command means for the dataset that is there, and the commit.

A command may meet no dataset, its own result, a damaged or outdated result of its own, or another command's. Its own
result stands, and another command's is replaced only under --overwrite. In doubt the rows are made again, and replace
the stored ones only if they are the same, so that repeating a command never changes what a trainer reads.
"""

from collections.abc import Sequence

from shardmill.base.errors import Conflict, DataError
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import describe_by_role
from shardmill.formats.dataset.lineage import is_carried
from shardmill.formats.dataset.manifest import Manifest
from shardmill.jobs.frame.build import Build, Change, with_fresh_selections
from shardmill.jobs.frame.recording import step_making_rows, with_rows_made, without_inputs
from shardmill.jobs.frame.request import Request, differing_option
from shardmill.storage.files import Source


class DatasetUpdate:
    """One command's change to a dataset's rows. Call `begin`; if that gives true, run the stages and call `commit`."""

    def __init__(self, build: Build, request: Request) -> None:
        self._build, self._request = build, request
        self._why_rebuilt: str | None = None  # set if the dataset seems to be this request's, and is made again
        self._is_damaged = False

    def begin(self) -> bool:
        """Whether there is work to do. Raises if the folder holds something that this command must not replace."""
        build = self._build
        build.name(self._request)
        if build.existing is None:
            build.refuse_work_of_another_tokenizer()
            return True
        if build.options.overwrite:
            self._warn_of_attachments(build.existing.manifest)
            return True
        return self._begin_on(build.existing)

    def commit(self, manifest: Manifest) -> None:
        """Store the command in the manifest, carry the attachments over, and swap the manifest in."""
        build, request, base = self._build, self._request, self._build.base
        manifest.request, manifest.command = request.digest, request.command
        manifest.revision = min(request.revision, base.manifest.revision) if base else request.revision
        if self._why_rebuilt and build.existing:
            self._require_the_same_content(manifest, build.existing.manifest)
        grown = list(manifest.attributes) if base else []
        if base:
            extended = {*request.keeps, *manifest.attributes}
            if outgrown := {name: each for name, each in base.manifest.attachments.items() if name not in extended}:
                build.outcome.remarks.append(
                    f"The new rows are not in {describe_by_role(outgrown)}. Run the same commands again to add them."
                )
            now = outgrown | manifest.attachments  # in their old order, which an export's columns follow
            manifest = manifest.with_attachments(
                {name: now[name] for name in (*base.manifest.attachments, *now) if name in now}
            )
        else:
            unwanted = self._no_longer_kept(manifest)
            kept = self._with_attachments_kept(manifest, expendable=[*build.made_later, *unwanted])
            manifest = kept.with_attachments({name: a for name, a in kept.attachments.items() if name not in unwanted})
        keeps_old_files = bool(base or self._why_rebuilt) and not self._is_damaged
        step = step_making_rows(build.options, request, manifest)
        old = build.existing.manifest if build.existing else None
        manifest = with_rows_made(manifest, step, old, is_appended=base is not None)
        (manifest,) = with_fresh_selections(Change(build, manifest, grown))
        build.commit(manifest, keep_existing=keeps_old_files)

    def _no_longer_kept(self, manifest: Manifest) -> list[str]:
        """The attributes that came with the present rows, and that a recipe's edited step no longer brings."""
        present = self._build.existing.manifest.attributes if self._build.existing and self._build.recipe else {}
        return [
            name
            for name, each in present.items()
            if (each.is_kept or is_carried(each)) and name not in manifest.attributes
        ]

    def _with_attachments_kept(self, manifest: Manifest, expendable: list[str]) -> Manifest:
        """Carry the present attachments over to a replacement, or raise if its rows are others."""
        output = self._build.output
        if not (output.existing and self._request.compare_with_source):
            return output.with_attachments_kept(manifest, expendable)
        # What came from a source is replaced with the rows, and displaces nothing that was attached here.
        present = output.existing.manifest
        with_the_rows = self._made_with_the_rows(present)
        attached_here = present.attachments.keys() - with_the_rows
        made = manifest.attributes.items()
        manifest = manifest.with_attachments({name: a for name, a in made if a.is_kept or name not in attached_here})
        if manifest.content_fingerprint() == present.fingerprint:
            return output.with_attachments_kept(manifest)
        output.refuse_to_lose_attachments(kept=[*manifest.attachments, *with_the_rows, *expendable])
        return manifest

    def _made_with_the_rows(self, present: Manifest) -> list[str]:
        """The present attributes that this command replaces along with the rows."""
        return [
            name
            for name, each in present.attributes.items()
            if (each.is_kept and name in self._request.keeps)
            or (self._request.compare_with_source and is_carried(each))
        ]

    def _begin_on(self, existing: Dataset) -> bool:
        build, request, manifest = self._build, self._request, existing.manifest
        kept = [attribute for attribute in manifest.attributes.values() if attribute.is_kept]
        damage = existing.damage(manifest.own_tables() + [table for each in kept for table in each.tables()])
        if damage and build.options.append:
            raise DataError(f"{damage} Restore it from a copy, or build the dataset again with --overwrite.")
        has_lost_its_sources = damage and existing.damage([manifest.sources])
        entries = None if has_lost_its_sources else list(existing.provenance)
        difference, doubt = request.difference(manifest, entries, build.options.append), self._doubt_about(existing)
        if dropped := [name for name in request.keeps if name not in manifest.attachments]:
            damage = damage or f"The attribute {dropped[0]!r} has been dropped."
        if build.options.append and build.recipe:
            self._refuse_edited_code(manifest)
        if build.options.append and (difference or doubt or damage):
            if manifest.revision != request.revision:
                build.warn(
                    "The rows that the dataset holds were made by an earlier release, which got some inputs wrong. "
                    "They stay as they are: build it again with --overwrite to have all rows made alike."
                )
            return True
        if difference:
            raise Conflict(
                f"{build.folder.url} already holds a dataset, made from other inputs or options: {difference}.",
                "Pass --append to add to it, or --overwrite to replace it.",
            )
        if not damage:
            refuse_old_losses(build, existing, request.sources)
        if not (damage or doubt):
            self._report_damaged_attachments(existing)
            build.already_done()
            return False
        self._is_damaged, self._why_rebuilt = bool(damage), damage or doubt
        build.warn(f"{self._why_rebuilt} It is being made again, and is replaced only by the same content.")
        return True

    def _refuse_edited_code(self, manifest: Manifest) -> None:
        """A recipe's step stands for all the rows that it has made, so the files that it names must be as they were."""
        step = step_making_rows(self._build.options, self._request, manifest)
        own = [each for each in manifest.steps if without_inputs(each.options) == without_inputs(step.options)]
        differences = [differing_option(each.resolved, step.resolved) for each in own if each.makes_rows]
        if differences and all(differences):
            raise Conflict(f"{self._build.folder.url} {differences[0]}.")

    def _doubt_about(self, existing: Dataset) -> str | None:
        """Why a dataset may not be this request's result, even though no difference shows."""
        if existing.manifest.revision != self._request.revision:
            return f"{existing.folder.url} was made by a release that computed its rows in another way."
        if not self._request.can_be_compared_with(existing.manifest):
            return f"{existing.folder.url} was made by a release that stored too little to recognise its command."
        return None

    def _require_the_same_content(self, new: Manifest, old: Manifest) -> None:
        """The rows must be the same, and so must the attributes that are made along with them."""
        kept = [name for name in self._request.keeps if name in old.attributes]
        has_its_values = all(new.attributes[name].content == old.attributes[name].content for name in kept)
        if not has_its_values or new.content_fingerprint() != old.fingerprint:
            raise Conflict(f"{self._why_rebuilt} Making it again gave other content, so it was left as it is.")
        self._build.outcome.remarks.append("The content is the same as before.")

    def _warn_of_attachments(self, present: Manifest) -> None:
        """A replacement keeps the attachments if it has the same rows, which shows only when the work is done."""
        build, keeps, made_again = self._build, self._request.keeps, self._made_with_the_rows(present)
        made_again += [
            *build.made_later,
            *(name for name, each in present.attributes.items() if build.recipe and each.is_kept),
        ]
        others = {name: each for name, each in present.attachments.items() if name not in made_again}
        if present.kind != self._request.kind or others.keys() & set(keeps):
            build.output.refuse_to_lose_attachments(kept=made_again)
        if others:
            build.tell(
                f"{build.folder.url} has {describe_by_role(others)}. If the rows turn out to be others, the job stops "
                "before it replaces them, and keeps its work."
            )

    def _report_damaged_attachments(self, dataset: Dataset) -> None:
        if not (dataset.manifest.attachments and dataset.damage()):  # one listing clears them all
            return
        for name, attachment in dataset.manifest.attachments.items():
            if damage := dataset.damage(attachment.tables()):
                advice = "Run its command again to mend it."
                self._build.outcome.remarks.append(f"The {attachment.role} {name!r} is damaged: {damage} {advice}")


def refuse_old_losses(build: Build, dataset: Dataset, sources: Sequence[Source]) -> None:
    """Raise if an earlier run skipped rows of these sources. Without --skip-errors, success means that none is lost."""
    urls = {source.url for source in sources}
    latest_entries = {entry.url: entry for entry in dataset.provenance if entry.url in urls}
    with_losses = [entry for entry in latest_entries.values() if entry.taken.lost]
    if with_losses and not build.options.skip_errors:
        count, first = sum(entry.taken.lost for entry in with_losses), with_losses[0]
        raise DataError(
            f"{build.folder.url} was made with --skip-errors, and lost {count:,} rows or files of these inputs, "
            f"the first in {first.name}. `shardmill info --losses` lists them. Pass --skip-errors to accept "
            "that, or build it again with --overwrite to try them again."
        )
