"""Unigram on normalized text: a Viterbi search for the pieces with the highest sum of scores.

Runs such as `-------` have several best paths, which only rounding tells apart. So the scores are added as the
`tokenizers` library adds them: in double precision, from the left, and of equal sums the one that was found first
stays, which is the one with the longest last piece.
"""

import numpy as np

from shardmill.base.arrays import Array
from shardmill.jobs.text.compiled import compiled, get, inlined, read_only
from shardmill.jobs.tokenizer.tokenizer_json import METASPACE, Config
from shardmill.jobs.tokenizer.words.trie import NONE, ROOT, Trie, child, value_at
from shardmill.jobs.tokenizer.words.utf8 import is_continuation

_SPACE, _METASPACE = ord(" "), np.frombuffer(METASPACE.encode(), np.uint8)
_UNKNOWN_PENALTY = 10.0  # a character that is no piece scores so much less than the worst piece
_STEP = np.dtype([("score", np.float64), ("start", np.int32), ("id", np.int32)])  # the best way to an offset


class Unigram:
    """The model of a tokenizer.json that `guard.py` has accepted."""

    def __init__(self, model: Config) -> None:
        self._pieces = Trie({piece.encode(): id_ for id_, (piece, _) in enumerate(model["vocab"])})
        self._scores, self._unknown = np.array([score for _, score in model["vocab"]], np.float64), model["unk_id"]
        self._unknown_score = float(self._scores.min()) - _UNKNOWN_PENALTY

    def encode(self, text: Array, offsets: Array) -> tuple[Array, Array]:
        """The ids of some texts that lie end to end, with spaces between their words, and each text's count."""
        longest = int(np.diff(offsets).max()) + len(_METASPACE)
        word, steps = np.empty(longest, np.uint8), np.empty(longest + 1, _STEP)
        word[: len(_METASPACE)] = _METASPACE
        scores = read_only(self._scores)
        return _encode(text, offsets, self._pieces.table, scores, self._unknown, self._unknown_score, word, steps)


@compiled
def _encode(
    text: Array,
    offsets: Array,
    pieces: Array,
    scores: Array,
    unknown: int,
    unknown_score: float,
    word: Array,
    steps: Array,
) -> tuple[Array, Array]:
    ids, lengths, count = np.empty(2 * len(text), np.uint32), np.empty(len(offsets) - 1, np.int64), 0
    for each in range(len(lengths)):
        first, at = count, offsets[each]
        while at < offsets[each + 1]:
            size = len(_METASPACE)
            while at < offsets[each + 1] and get(text, at) != _SPACE:
                word[np.uint64(size)] = get(text, at)
                size, at = size + 1, at + 1
            if size > len(_METASPACE):
                _search(word, size, pieces, scores, unknown, unknown_score, steps)
                count = _trace_back(steps, size, unknown, ids, count)
            at += 1
        lengths[each] = count - first
    return ids[:count], lengths


@inlined
def _search(
    word: Array, size: int, pieces: Array, scores: Array, unknown: int, unknown_score: float, steps: Array
) -> None:
    for at in range(size + 1):
        steps[at]["score"] = -np.inf if at else 0.0
    start = 0
    while start < size:
        character_end = start + 1
        while character_end < size and is_continuation(get(word, character_end)):
            character_end += 1
        so_far, node, is_a_piece = steps[start]["score"], ROOT, False
        for at in range(start, size):
            node = child(pieces, node, get(word, at))
            if node == NONE:
                break
            id_ = value_at(pieces, node)
            if id_ != NONE:
                _offer(steps, start, at + 1, id_, get(scores, id_) + so_far)
                is_a_piece |= at + 1 == character_end
        if not is_a_piece:
            _offer(steps, start, character_end, unknown, unknown_score + so_far)
        start = character_end


@inlined
def _offer(steps: Array, start: int, stop: int, id_: int, score: float) -> None:
    step = steps[np.uint64(stop)]
    if score > step["score"]:
        step["score"], step["start"], step["id"] = score, start, id_


@inlined
def _trace_back(steps: Array, stop: int, unknown: int, ids: Array, count: int) -> int:
    """Put the best path after the first `count` ids, with one id for a run of unknowns. Gives their new count."""
    first = count
    while stop:
        step = steps[np.uint64(stop)]
        if not (step["id"] == unknown and count > first and ids[count - 1] == unknown):
            ids[count] = step["id"]
            count += 1
        stop = step["start"]
    for each in range((count - first) // 2):
        ids[first + each], ids[count - 1 - each] = ids[count - 1 - each], ids[first + each]
    return count
