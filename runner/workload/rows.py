"""What a row of a workload may hold."""

from typing import Annotated

from msgspec import Meta, Struct

from runner.config.schema import MAX_SEQUENCE_TOKENS
from runner.files.records import Count, Index

PLACEHOLDER = -1  # the token id of an image's positions
PROMPT_KEYS = ("prompt", "messages", "prompt_token_ids", "hash_ids")
Label = str | int
TokenId = Annotated[int, Meta(ge=PLACEHOLDER, le=2**31 - 1)]
Length = Annotated[int, Meta(ge=0, le=MAX_SEQUENCE_TOKENS)]


class Part(Struct):
    type: str
    text: str | None = None


class Message(Struct, forbid_unknown_fields=True):
    role: str
    content: str | list[Part]


class Place(Struct):
    offset: Index
    length: Count


class Images(Struct):
    mm_positions: list[Place]
    mm_hashes: list[Label]


class Trace(Struct):
    """The prompt of a row of a Mooncake trace."""

    hash_ids: list[Index]
    input_length: Length


class Row(Struct):
    prompt: str | None = None
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    prompt_token_ids: list[TokenId] | None = None
    request_id: Label | None = None
    cache_salt: Label | None = None
    multimodal_inputs: Images | None = None
    output_length: Length | None = None
