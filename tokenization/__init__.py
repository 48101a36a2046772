"""BERT's tokenizer, which splits text into words (basic.py) and words into vocabulary pieces (wordpiece.py)."""

from .added_tokens import AddedToken
from .basic import BasicTokenizer
from .batch_encoding import BatchEncoding
from .tokenizer import BertTokenizer, train_tokenizer
from .wordpiece import WordpieceTokenizer

# The names of transformers' other tokenizer classes.
AutoTokenizer = BertTokenizer
BertTokenizerFast = BertTokenizer

__all__ = [
    "AddedToken",
    "AutoTokenizer",
    "BasicTokenizer",
    "BatchEncoding",
    "BertTokenizer",
    "BertTokenizerFast",
    "WordpieceTokenizer",
    "train_tokenizer",
]
