"""From stored token ids back to their text, and to the words and n-grams that `dedup` and `decontaminate` compare.

For the text, `fidelity.py` decides whether a tokenizer has kept it, and `detokenizing.py` gives its exact bytes.

The steps to words, each on many rows at once. A batch of rows is one flat array, with the rows' offsets in it.

1. `token_text.py` decodes: it knows the bytes of each id.
2. `normalizing.py` removes the differences of case, white space and typography.
3. `segmentation.py` segments normalized text into words, and the gaps between them.
4. `words.py` holds the result, and hashes its n-grams.

Stored content hashes and MinHash signatures depend on every rule and constant of these steps. A change to one of them
must raise the `METHOD` that is stored with them.
"""
