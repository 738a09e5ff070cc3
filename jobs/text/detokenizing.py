"""From a dataset's ids to the exact bytes of its texts.

Joining the tokens' bytes is not enough. BOS and EOS were no part of the text, and neither was the *dummy prefix*, the
space that SentencePiece puts before it. Cutting those out of the bytes would copy them all again. So the ids are first
turned into indices of a longer table, which also has an empty string, and each token without its leading space.

Some tokenizers add the dummy prefix only where the text has no space there already, so that "a" and " a" have the same
ids. Then the space is removed only if encoding would put it back, and the text gives the same ids again.
"""

import functools
from dataclasses import dataclass

import numpy as np

from shardmill.base.arrays import Array
from shardmill.formats.dataset.manifest import Manifest
from shardmill.jobs.text.byte_strings import ByteStrings
from shardmill.jobs.text.fidelity import DummyPrefix
from shardmill.jobs.text.token_text import CACHED_TABLES, TokenText


@dataclass(frozen=True)
class Markers:
    """The ids that are no text where they stand first or last in a row."""

    opening: tuple[int, ...] = ()
    closing: tuple[int, ...] = ()

    @classmethod
    def of(cls, manifest: Manifest) -> "Markers":
        """A dataset's BOS and EOS. An import does not know them, and takes any special token for one."""
        assert manifest.tokenizer
        if "eos_id" not in manifest.options:
            special = tuple(manifest.tokenizer.special_tokens.values())
            return cls(special, special)
        bos, eos = manifest.options.get("bos_id"), manifest.options["eos_id"]
        return cls(() if bos is None else (bos,), () if eos is None else (eos,))


@dataclass(frozen=True)
class Detokenizer:
    """Decodes rows of ids, for a tokenizer that has not lost the text: `strings.take(indices_of(...))`."""

    # Each id's bytes, and then no bytes. With a dummy prefix, all those follow once more, without a leading space.
    strings: ByteStrings
    nothing: int  # the index of no bytes
    dummy_prefix: DummyPrefix
    is_separator: Array  # by id: whether it is no part of a text that has a dummy prefix, as an added token is not

    @staticmethod
    @functools.lru_cache(CACHED_TABLES)
    def of(text: TokenText) -> "Detokenizer":
        fidelity, tokens = text.fidelity, text.strings.to_list()
        for id_, content in fidelity.added_text.items():
            tokens[id_] = content.encode()
        is_separator = np.zeros(len(tokens), bool)
        is_separator[[*fidelity.separators, text.nothing]] = True
        if fidelity.dummy_prefix != "never":
            tokens += [token.removeprefix(b" ") for token in tokens]
        return Detokenizer(ByteStrings.of(tokens), text.nothing, fidelity.dummy_prefix, is_separator)

    def indices_of(self, ids: Array, row_offsets: Array, markers: Markers) -> Array:
        """For each id, the index in `strings` of the text that it stands for.

        The rows may reach beyond the ids on either side. The index of an id at such a cut cannot be relied on.
        """
        indices, starts, stops = ids.astype(np.uint32), row_offsets[:-1], row_offsets[1:]
        has_bos = _has_one_of(markers.opening, indices, starts)
        has_eos = _has_one_of(markers.closing, indices, stops - 1)
        indices[starts[has_bos]] = indices[stops[has_eos] - 1] = self.nothing
        if self.dummy_prefix != "never":
            indices[self._dummy_prefixes(indices, starts + has_bos, stops)] += self.nothing + 1
        return indices

    def _dummy_prefixes(self, ids: Array, starts: Array, stops: Array) -> Array:
        """The positions of the tokens whose leading space is a dummy prefix, given where the rows' texts lie."""
        is_here = (starts >= 0) & (starts < stops.clip(max=len(ids)))
        firsts, stops = starts[is_here], stops[is_here]
        if self.dummy_prefix == "always":
            firsts = np.union1d(firsts, np.flatnonzero(self.is_separator[ids[:-1]]) + 1)
            return np.asarray(firsts[~self.is_separator[ids[firsts]]])
        seconds = np.where(firsts + 1 < stops, ids.take(firsts + 1, mode="clip"), self.nothing)
        rest_of_the_first = ids[firsts] + self.nothing + 1
        has_a_rest = self.strings.offsets[rest_of_the_first + 1] > self.strings.offsets[rest_of_the_first]
        next_bytes = self.strings.data[self.strings.offsets[np.where(has_a_rest, rest_of_the_first, seconds)]]
        would_get_one = (has_a_rest | ~self.is_separator[seconds]) & (next_bytes != ord(" "))
        return np.asarray(firsts[would_get_one & ~self.is_separator[ids[firsts]]])


def _has_one_of(wanted: tuple[int, ...], ids: Array, positions: Array) -> Array:
    """For each position, whether it lies among the ids and has one of the wanted."""
    return np.asarray((positions >= 0) & (positions < len(ids)) & np.isin(ids.take(positions, mode="clip"), wanted))
