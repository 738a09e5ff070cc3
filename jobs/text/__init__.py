"""From stored token ids to the words and n-grams that `dedup` and `decontaminate` compare.

The steps, each on many rows at once. A batch of rows is one flat array, with the offsets at which its rows start.

1. `token_text.py` decodes: it knows the bytes of each id.
2. `normalizing.py` removes the differences of case, white space and typography.
3. `segmentation.py` segments normalized text into words, and the gaps between them.
4. `words.py` holds the result, and hashes its n-grams.

Stored content hashes and MinHash signatures depend on every rule and constant of steps 2 to 4. A change to one of them
must raise the `METHOD` that is stored with them.
"""
