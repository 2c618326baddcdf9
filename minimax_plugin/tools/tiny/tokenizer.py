"""A byte-level tokenizer with a few hundred syllables, so that any text encodes and output is readable."""

import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ("<pad>", "<bos>", "<eos>", "<image>", "<video>")
SIZE = 512
SPACE = "\u0120"  # How a byte-level vocabulary spells it.

SETTINGS = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "processor_class": "PreTrainedTokenizerFast",  # Text only, so that loading needs no image library.
    "pad_token": "<pad>",
    "bos_token": "<bos>",
    "eos_token": "<eos>",
    "chat_template": (
        "{% for message in messages %}<bos>{{ message['role'] }}\n"
        "{% if message['content'] is string %}{{ message['content'] }}"
        "{% else %}{% for part in message['content'] %}{{ part['text'] }}{% endfor %}{% endif %}"
        "<eos>{% endfor %}{% if add_generation_prompt %}<bos>assistant\n{% endif %}"
    ),
}


def _merges() -> list[tuple[str, str]]:
    vowels = "aeiou"
    syllables = [
        (first, second) for first in string.ascii_lowercase if first not in vowels for second in vowels
    ]
    words = [(SPACE, first + second) for first, second in syllables]
    endings = [(first + second, "n") for first, second in syllables]
    return (syllables + words + endings)[: SIZE - len(SPECIAL) - 256]


def vocabulary() -> list[str]:
    return [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in _merges())]


def spoken() -> list[bool]:
    """Whether each token is one that the model should say: plain letters, with or without a space."""
    letters = (token.removeprefix(SPACE) for token in vocabulary())
    return [token.isascii() and token.isalpha() for token in letters]


def build() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary())}, _merges()))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL))
    return tokenizer
