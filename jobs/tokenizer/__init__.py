"""The reference tokenizer's ids, from a faster engine wherever that is shown to be safe."""
