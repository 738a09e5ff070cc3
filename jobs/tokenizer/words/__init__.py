"""The word cache: a fast engine for SentencePiece BPE, WordPiece and Unigram, in loops that numba compiles."""
