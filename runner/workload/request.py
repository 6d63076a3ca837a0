"""A request, and how a workload's row becomes one."""

from __future__ import annotations

import hashlib
import itertools
import reprlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fd_ops.cache import Image
from runner.config.schema import MAX_SEQUENCE_TOKENS
from runner.errors import RunnerError
from runner.files.fields import Fields
from runner.workload.tokenizer import Messages, Tokenizer

PLACEHOLDER = -1  # the token id of an image's positions
DEFAULT_NEW_TOKENS = 32
PROMPT_KEYS = ("prompt", "messages", "prompt_token_ids", "hash_ids")
OTHER_KEYS = ("request_id", "cache_salt", "multimodal_inputs", "output_length", "input_length")
IMAGES_KEYS = ("mm_positions", "mm_hashes")  # of multimodal_inputs
PLACE_KEYS = ("offset", "length")  # of each of mm_positions
MAX_PROMPT_CHARS = MAX_SEQUENCE_TOKENS  # a million tokens of text take about a quarter of this
_TOKEN_MASK = 2**31 - 1


@dataclass(frozen=True, eq=False, kw_only=True)
class Request:
    index: int  # in file order, from 0
    request_id: str
    token_ids: NDArray[np.int32]  # the prompt
    max_new_tokens: int
    images: tuple[Image, ...] = ()
    cache_salt: str | None = None
    source: str = "prompt_token_ids"  # the one of PROMPT_KEYS that gave the prompt
    where: str = ""  # file and line, for messages

    @property
    def max_cached_tokens(self) -> int:
        """The last generated token is never written to the cache."""
        return len(self.token_ids) + self.max_new_tokens - 1

    def content_ids(self) -> NDArray[np.int32]:
        """The prompt, with each image's positions holding ids that follow from its hash."""
        ids = self.token_ids.copy()
        for image in self.images:
            stream = hashlib.shake_128(image.hash.encode()).digest(4 * image.length)
            ids[image.offset : image.end] = np.frombuffer(stream, "<u4") >> 1
        return ids


@dataclass(frozen=True)
class RowParser:
    tokenizer: Tokenizer
    max_new_tokens: int | None
    trace_block_size: int = 512

    def parse(self, index: int, row: Fields) -> Request:
        token_ids = self._prompt(row)
        if not 0 < len(token_ids) <= MAX_SEQUENCE_TOKENS:
            raise row.error(
                f"a prompt must have 1 to {MAX_SEQUENCE_TOKENS:,} tokens, got {len(token_ids):,}"
            )
        images = _images(row, len(token_ids))
        if "prompt_token_ids" in row:
            _check_placeholders(row, token_ids, images)
        return Request(
            index=index,
            request_id=row.label("request_id", str(index)),
            token_ids=token_ids,
            max_new_tokens=self._new_tokens(row),
            images=images,
            cache_salt=row.label("cache_salt") if "cache_salt" in row else None,
            source=next(key for key in PROMPT_KEYS if key in row),
            where=row.where,
        )

    def _prompt(self, row: Fields) -> NDArray[np.int32]:
        given = [key for key in PROMPT_KEYS if key in row]
        if len(given) != 1:
            found = " and ".join(given) or f"none among {reprlib.repr(list(row))}"
            raise row.error(f"a row needs exactly one of {', '.join(PROMPT_KEYS)}; found {found}")
        if "hash_ids" in row:
            return self._trace_prompt(row)
        if "prompt_token_ids" in row:
            return row.integers("prompt_token_ids", np.int32, PLACEHOLDER)
        prompt = row.text("prompt") if "prompt" in row else _messages(row)
        _check_text_length(row, prompt)
        try:
            if isinstance(prompt, str):
                return np.array(self.tokenizer.encode(prompt), np.int32)
            return np.array(self.tokenizer.encode_chat(prompt), np.int32)
        except RunnerError as error:
            raise row.error(str(error)) from error

    def _trace_prompt(self, row: Fields) -> NDArray[np.int32]:
        """Equal ids become equal runs of tokens; other ids differ within a run's first three."""
        size = self.trace_block_size
        length = row.integer("input_length", maximum=MAX_SEQUENCE_TOKENS)
        ids = row.integers("hash_ids", np.uint64)
        if len(ids) != -(-length // size):
            raise row.error(
                f"input_length {length} needs {-(-length // size)} hash_ids of {size} tokens, but "
                f"there are {len(ids)}; set workload.trace_block_size to the trace's block size"
            )
        runs = np.repeat((ids & _TOKEN_MASK).astype(np.int32), size).reshape(-1, size)
        if ids.max() > _TOKEN_MASK:
            runs[:, 1:2] ^= (ids[:, None] >> 31 & _TOKEN_MASK).astype(np.int32)
            runs[:, 2:3] ^= (ids[:, None] >> 62).astype(np.int32)
        return runs.reshape(-1)[:length]

    def _new_tokens(self, row: Fields) -> int:
        if "output_length" not in row:
            return self.max_new_tokens or DEFAULT_NEW_TOKENS
        # Traces record 0 for a request that was cut off; its prefill still yields one token.
        wanted = max(1, row.integer("output_length", minimum=0, maximum=MAX_SEQUENCE_TOKENS))
        return min(wanted, self.max_new_tokens or wanted)


def _check_text_length(row: Fields, prompt: str | Messages) -> None:
    """Before tokenizing, which needs many times the text's memory."""
    texts = [prompt] if isinstance(prompt, str) else [t for turn in prompt for t in turn.values()]
    if (length := sum(map(len, texts))) > MAX_PROMPT_CHARS:
        raise row.error(f"a prompt may have {MAX_PROMPT_CHARS:,} characters, got {length:,}")


def _messages(row: Fields) -> Messages:
    turns = row.children("messages")
    if not turns:
        raise row.error("messages is empty")
    for turn in turns:
        if extra := [key for key in turn if key not in ("role", "content")]:
            raise row.error(f"a message may have role and content, but not {reprlib.repr(extra)}")
    return [{"role": turn.keyword("role"), "content": _content(turn)} for turn in turns]


def _content(turn: Fields) -> str:
    if not isinstance(turn.raw("content"), list):
        return turn.text("content")
    parts = turn.children("content")
    if any(part.keyword("type") != "text" for part in parts):
        raise turn.error("a message may hold only text; give images with prompt_token_ids")
    return "".join(part.text("text") for part in parts)


def _images(row: Fields, num_tokens: int) -> tuple[Image, ...]:
    if "multimodal_inputs" not in row or row.raw("multimodal_inputs") == {}:
        return ()
    inputs = row.child("multimodal_inputs")
    places, hashes = inputs.children("mm_positions"), inputs.labels("mm_hashes")
    if len(places) != len(hashes):
        raise row.error(f"there are {len(places)} mm_positions but {len(hashes)} mm_hashes")
    if not all(hashes):
        raise row.error("mm_hashes holds an empty hash")
    images = [
        Image(place.integer("offset", minimum=0), place.integer("length"), image_hash)
        for place, image_hash in zip(places, hashes, strict=True)
    ]
    images.sort(key=lambda image: image.offset)
    for first, second in itertools.pairwise(images):
        if first.end > second.offset:
            raise row.error(f"the images at offsets {first.offset} and {second.offset} overlap")
    if images and images[-1].end > num_tokens:
        raise row.error(f"an image ends at {images[-1].end}, after the {num_tokens} prompt tokens")
    return tuple(images)


def _check_placeholders(
    row: Fields, token_ids: NDArray[np.int32], images: tuple[Image, ...]
) -> None:
    """A placeholder without a hash would make different images look alike to the cache."""
    stray = token_ids == PLACEHOLDER
    for image in images:
        stray[image.offset : image.end] = False
    if stray.any():
        raise row.error(f"prompt_token_ids[{stray.argmax()}] is -1, but no image covers it")
