"""From text to token ids and back."""

import re
import zlib
from functools import cached_property
from typing import Any, Final

from runner.errors import RunnerError, require
from runner.models.checkpoint import Checkpoint

Messages = list[dict[str, Any]]
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class WordTokenizer:
    """A stand-in that needs no download: one token for each word, number or other sign.

    Texts that start alike get ids that start alike, which is all that a cache can tell.
    """

    name: Final = "words"
    _PIECE = re.compile(r" ?[A-Za-z]{1,12}| ?[0-9]{1,3}| ?\S|\s{1,8}")

    def encode(self, text: str) -> list[int]:
        return [zlib.crc32(piece.encode()) >> 1 for piece in self._PIECE.findall(text)]

    def encode_chat(self, messages: Messages) -> list[int]:
        turns = "".join(f"{turn['role']}\n{turn['content']}\n" for turn in messages)
        return self.encode(f"{turns}assistant\n")


class CheckpointTokenizer:
    """A checkpoint's own tokenizer and chat template, loaded when first needed."""

    name: Final = "checkpoint"

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    @cached_property
    def available(self) -> bool:
        return any(
            (self._checkpoint.tokenizer_folder / name).is_file() for name in _TOKENIZER_FILES
        )

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, verbose=False))

    def encode_chat(self, messages: Messages) -> list[int]:
        """The conversation, followed by what opens the assistant's reply."""
        tokenizer, folder = self._tokenizer, self._checkpoint.tokenizer_folder
        if not tokenizer.chat_template:
            raise RunnerError(f"{folder} has no chat template; use workload=file with prompt rows")
        try:
            text = tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RunnerError(f"the chat template refused the messages: {error}") from error
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=True))

    @cached_property
    def _tokenizer(self) -> Any:
        folder = self._checkpoint.tokenizer_folder
        if not self.available:
            raise RunnerError(
                f"{folder} has no tokenizer; use workload=file with prompt_token_ids rows"
            )
        auto = require("transformers").AutoTokenizer
        try:
            return auto.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise RunnerError(f"{folder}: cannot load the tokenizer: {error}") from error


Tokenizer = WordTokenizer | CheckpointTokenizer


def tokenizer_for(checkpoint: Checkpoint | None, *, real_model: bool = False) -> Tokenizer:
    """A real model needs its own tokenizer. Other tasks use it if there is one."""
    if checkpoint is None:
        return WordTokenizer()
    own = CheckpointTokenizer(checkpoint)
    return own if real_model or own.available else WordTokenizer()
