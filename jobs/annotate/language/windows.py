"""The compiled loops of language identification: sampling windows of text, and scoring them under py3langid's model.

That model is an Aho-Corasick automaton which finds byte n-grams, and a weight for each n-gram in each class. Both are
far larger than a processor's cache, so the loops are arranged to wait for several loads from memory at once.
"""

import sys

import numpy as np

from shardmill.base.arrays import Array
from shardmill.jobs.text.compiled import compiled, inlined

WINDOW_BYTES = 256
_LONGEST_WINDOW = WINDOW_BYTES + 3  # its ends are moved to those of characters
_LEAST_SAMPLE, _THEN_ONE_IN = 8, 16  # windows of a text
_LANES = 16  # windows that go through the automaton side by side
_WEIGHT_UNITS = 512  # the weights are float16 numbers below -2, so each is a whole number of 512ths
_COUNT_FACTORS = (np.log1p(np.arange(_LONGEST_WINDOW + 1)) / _WEIGHT_UNITS).astype(np.float32)
_SPACE = ord(" ")
# The blocks of the scripts in which none of the model's languages is written, as pairs of a start and a stop. It looks
# at bytes, and so would be sure that Cherokee is Amharic.
_UNKNOWN_SCRIPTS = [
    (0x0700, 0x0750),  # Syriac
    (0x0780, 0x0860),  # Thaana to Mandaic
    (0x13A0, 0x1780),  # Cherokee to Tagbanwa
    (0x1800, 0x1C80),  # Mongolian to Ol Chiki
    (0x2C00, 0x2C60),  # Glagolitic
    (0x2C80, 0x2D00),  # Coptic
    (0x2D30, 0x2D80),  # Tifinagh
    (0xA000, 0xA640),  # Yi to Vai
    (0xA6A0, 0xA700),  # Bamum
    (0xA800, 0xAC00),  # Syloti Nagri to Meetei Mayek
    (0x10000, 0x1F000),  # the scripts and notations of the supplementary plane
]
_OTHER, _LETTER, _UNKNOWN = range(3)  # kinds of character
_FEWEST_LETTERS = 0.25  # of a window's bytes. The model is as sure that Arabic digits are Kurdish
_TWO_BYTES = 0x800  # the code points below it take at most two


def character_kinds() -> Array:
    """By code point: whether it is a letter that the model can judge, a character that it cannot, or neither."""
    is_a_letter = np.strings.isalpha(np.arange(sys.maxunicode + 1, dtype=np.uint32).view("U1"))
    kinds = np.where(is_a_letter, _LETTER, _OTHER).astype(np.uint8)
    for start, stop in _UNKNOWN_SCRIPTS:
        kinds[start:stop] = _UNKNOWN
    return kinds


def _small_form(capital: str) -> int:
    """A letter's code point in lower case, if that takes as many bytes."""
    small = capital.lower()
    return ord(small if len(small) == 1 and len(small.encode()) == len(capital.encode()) else capital)


_SMALL_FORM = np.array([_small_form(chr(code)) for code in range(_TWO_BYTES)], np.int16)
_IS_SMALL = np.array([chr(code).islower() for code in range(_TWO_BYTES)])


def fixed_point(weights: Array) -> Array:
    """The weights as 16-bit integers, since numba has no float16, with each row padded to whole SIMD registers."""
    integers = np.zeros((len(weights), -(-weights.shape[1] // 16) * 16), np.int16)
    np.multiply(weights, _WEIGHT_UNITS, out=integers[:, : weights.shape[1]], dtype=np.float32, casting="unsafe")
    return integers


@compiled
def sample(data: Array, offsets: Array) -> tuple[Array, Array, Array]:
    """Cut each UTF-8 text into equal windows, and take some from all along it. Even an empty text has one.

    Gives a row of bytes for each window, each window's length, and the offsets of each text's windows.
    """
    most = longest = 0
    for number in range(len(offsets) - 1):
        length = offsets[number + 1] - offsets[number]
        most, longest = most + _sample_size(_window_count(length)), max(longest, length)
    text, windows = np.empty(longest + 1, np.uint8), np.zeros((most, _LONGEST_WINDOW), np.uint8)
    lengths, window_offsets, taken = np.zeros(most, np.int64), np.zeros(len(offsets), np.int64), 0
    for number in range(len(offsets) - 1):
        length = _collapse_white_space(data[offsets[number] : offsets[number + 1]], text)
        count = _window_count(length)
        size = _sample_size(count)
        for place in range(size):
            window = (2 * place + 1) * count // (2 * size)  # the middle one of its stretch
            start = _start_of_character(text, window * length // count)
            stop = _start_of_character(text, (window + 1) * length // count)
            _copy_window(text[start:stop], windows[taken])
            lengths[taken] = stop - start
            taken += 1
        window_offsets[number + 1] = taken
    return windows[:taken], lengths[:taken], window_offsets


@inlined
def _window_count(length: int) -> int:
    return max((length + WINDOW_BYTES - 1) // WINDOW_BYTES, 1)


@inlined
def _sample_size(count: int) -> int:
    return min(count, _LEAST_SAMPLE + count // _THEN_ONE_IN)


@inlined
def _collapse_white_space(text: Array, out: Array) -> int:
    """Copy a text with one space for each run of white space and none at its ends, and give the length of that.

    Indentation would otherwise fill windows. The byte after the copy is a space.
    """
    length, follows_a_word = np.uint64(0), False
    for byte in text:
        is_in_a_word = byte > _SPACE
        out[length] = max(byte, _SPACE)
        length += np.uint64(is_in_a_word | follows_a_word)
        follows_a_word = is_in_a_word
    out[length] = _SPACE
    return int(np.int64(length)) - (1 if length and not follows_a_word else 0)


@inlined
def _start_of_character(text: Array, place: int) -> int:
    while text[place] & 0xC0 == 0x80:
        place -= 1
    return place


@inlined
def _copy_window(text: Array, out: Array) -> None:
    """A window that is nearly all in capitals, as a licence's disclaimer is, is put into lower case."""
    small_letters = capitals = beyond_ascii = 0
    for place in range(len(text)):
        byte = out[place] = text[place]
        small_letters += (byte >= ord("a")) & (byte <= ord("z"))
        capitals += (byte >= ord("A")) & (byte <= ord("Z"))
        beyond_ascii += byte >= 0x80
    for place in range(len(text) if beyond_ascii else 0):
        if 0xC0 <= text[place] < 0xE0:  # begins a character of two bytes, as Cyrillic and Greek ones are
            code = _code_point(text, place, 2)
            small_letters, capitals = small_letters + _IS_SMALL[code], capitals + (_SMALL_FORM[code] != code)
    for place in range(len(text) if capitals > 8 * small_letters else 0):
        if text[place] < 0x80:
            out[place] = _SMALL_FORM[text[place]]
        elif 0xC0 <= text[place] < 0xE0:
            small = _SMALL_FORM[_code_point(text, place, 2)]
            out[place], out[place + 1] = 0xC0 | small >> 6, 0x80 | small & 0x3F


@compiled
def features_in(windows: Array, lengths: Array, moves: Array, state_rows: Array, state_features: Array) -> Array:
    """For each byte of each window, the n-gram that ends there, or -1."""
    features, states = np.empty(windows.shape, np.int32), np.zeros(len(windows), np.uint32)
    for first in range(0, len(windows), _LANES):
        stop, longest = min(first + _LANES, len(windows)), 0
        for window in range(first, stop):
            longest = max(longest, lengths[window])
        for place in range(longest):
            for window in range(first, stop):
                state = states[window] = moves[state_rows[states[window]], windows[window, place]]
                features[window, place] = state_features[state]
    return features


@compiled
def log_likelihoods(features: Array, lengths: Array, weights: Array) -> Array:
    """For each window and class, the sum of the weights of the window's n-grams, each times log(1 + its count)."""
    sums = np.zeros((len(features), weights.shape[1]), np.float32)
    counts = np.zeros(len(weights), np.uint16)
    found, factors = np.zeros(_LONGEST_WINDOW + 4, np.uint32), np.zeros(_LONGEST_WINDOW + 4, np.float32)
    for window in range(len(features)):
        distinct = 0
        for feature in features[window, : lengths[window]]:
            if feature >= 0:
                found[distinct] = feature
                distinct += counts[feature] == 0
                counts[feature] += 1
        for place in range(distinct):
            factors[place] = _COUNT_FACTORS[counts[found[place]]]
            counts[found[place]] = 0
        factors[distinct : distinct + 4] = 0
        for place in range(0, distinct, 4):
            _add_four_rows(weights, found, factors, place, sums[window])
    return sums


@inlined
def _add_four_rows(weights: Array, rows: Array, factors: Array, first: int, sums: Array) -> None:
    a, b, c, d = rows[first], rows[first + 1], rows[first + 2], rows[first + 3]
    of_a, of_b, of_c, of_d = factors[first], factors[first + 1], factors[first + 2], factors[first + 3]
    for column in range(len(sums)):
        first_two = of_a * np.float32(weights[a, column]) + of_b * np.float32(weights[b, column])
        last_two = of_c * np.float32(weights[c, column]) + of_d * np.float32(weights[d, column])
        sums[column] += first_two + last_two


@compiled
def share_to_judge(windows: Array, lengths: Array, kinds: Array) -> Array:
    """For each window, the share of its bytes besides spaces that the model can judge. Few letters lower it."""
    shares = np.zeros(len(windows), np.float32)
    for number in range(len(windows)):
        window, visible, letters, unknown, beyond_ascii = windows[number], 0, 0, 0, 0
        for place in range(lengths[number]):
            visible += window[place] != _SPACE
            letters += (window[place] | 32 >= ord("a")) & (window[place] | 32 <= ord("z"))
            beyond_ascii += window[place] >= 0x80
        for place in range(lengths[number] if beyond_ascii else 0):
            if window[place] >= 0xC0:
                size = 2 + (window[place] >= 0xE0) + (window[place] >= 0xF0)
                kind = kinds[_code_point(window, place, size)]
                letters, unknown = letters + size * (kind == _LETTER), unknown + size * (kind == _UNKNOWN)
        shares[number] = min(visible - unknown, letters / _FEWEST_LETTERS) / max(visible, 1)
    return shares


@inlined
def _code_point(text: Array, start: int, size: int) -> int:
    code_point = int(text[start] & (0x7F >> size))
    for place in range(start + 1, start + size):
        code_point = code_point << 6 | text[place] & 0x3F
    return code_point
