"""Keeps `transformers` from rebuilding tokenizer.json as the tokenizer that this type of model usually has.

Naming this class is enough. The ids are the same whether or not you trust it.
"""

from transformers import PreTrainedTokenizerFast


class PlainTokenizer(PreTrainedTokenizerFast):
    """Runs tokenizer.json as it stands."""
