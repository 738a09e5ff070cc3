"""Loading a transformers tokenizer, as the jobs and the loaders both must."""

from typing import Any


def load_auto_tokenizer(name: str, trust_remote_code: bool) -> Any:
    """The tokenizer that AutoTokenizer gives for a Hub name or a folder where mistral-common is not installed.

    Where it is, AutoTokenizer hands Mistral's models to a class that has no added tokens and no chat template. A
    dataset must not depend on what else is installed.
    """
    from transformers import AutoTokenizer, TokenizersBackend  # the import takes seconds

    loaded = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    return TokenizersBackend.from_pretrained(name) if type(loaded).__name__ == "MistralCommonBackend" else loaded
