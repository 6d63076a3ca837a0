"""Block keys: a SHA-256 chain over everything that decides a block's contents.

Stored blocks are found by these keys, so the encoding is a stored format. Every field is a
one-byte tag, a little-endian 64-bit length and the bytes; no two inputs share an encoding.
A block's key hashes its parent's key (P), its tokens (T), and the fields of its images.
"""

from __future__ import annotations

import copy
import struct
from collections.abc import Iterable, Sequence, ValuesView
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fd_ops._native import Hasher
from fd_ops.cache.manager.tenants import NO_TENANT
from fd_ops.runtime.scalars import check_integer

TokenIds = Sequence[int] | NDArray[np.integer[Any]]

_FORMAT = b"fd-ops block key 1"
TOKEN_BYTES = 4
_INT32 = np.iinfo(np.int32)


@dataclass(frozen=True)
class Image:
    """An image, or any other embedded input, whose placeholder tokens do not say what it shows.

    Attributes:
        offset: the position of its first token in the prompt.
        length: how many tokens it fills.
        hash: stands for its contents. Blocks that it touches match only the same hash.
    """

    offset: int
    length: int
    hash: str

    def __post_init__(self) -> None:
        check_integer(self.offset, "an image's offset")
        check_integer(self.length, "an image's length", 1)
        if not isinstance(self.hash, str) or not self.hash:
            raise ValueError(f"an image's hash must be a non-empty string, got {self.hash!r}")

    @property
    def end(self) -> int:
        """The position after its last token."""
        return self.offset + self.length


def field(tag: bytes, value: bytes) -> bytes:
    return tag + len(value).to_bytes(8, "little") + value


def _text_field(tag: bytes, name: str, text: str) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string, got {text!r}")
    return field(tag, text.encode("utf-8", "surrogatepass"))


def root_key(identity: str, block_size: int) -> bytes:
    """What every chain of one model starts from."""
    size = field(b"B", struct.pack("<q", block_size))
    return sha256(field(b"F", _FORMAT) + size + _text_field(b"W", "identity", identity)).digest()


def fresh_root(root: bytes, previous: bytes) -> bytes:
    """A root that differs from `previous` and from all before it. Stored keys never have one."""
    return sha256(field(b"R", root) + field(b"P", previous)).digest()


def pack_tokens(token_ids: TokenIds | ValuesView[int]) -> bytes:
    """As little-endian int32."""
    if isinstance(token_ids, np.ndarray):
        if token_ids.ndim != 1 or token_ids.dtype.kind not in "iu":
            got = f"{token_ids.dtype}{list(token_ids.shape)}"
            raise TypeError(f"token_ids must be a one-dimensional integer array, got {got}")
        wide = token_ids.size and not np.can_cast(token_ids.dtype, np.int32)
        if wide and not _INT32.min <= token_ids.min() <= token_ids.max() <= _INT32.max:
            raise ValueError("token_ids must be integers that fit in 32 bits")
        return token_ids.astype("<i4", copy=False).tobytes()
    try:
        return struct.pack(f"<{len(token_ids)}i", *token_ids)
    except struct.error as error:
        raise ValueError(f"token_ids must be integers that fit in 32 bits: {error}") from None


class KeyChain:
    """One sequence's tokens and the keys of its full blocks, computed as they are asked for."""

    def __init__(
        self,
        block_size: int,
        token_ids: TokenIds,
        images: Iterable[Image],
        salt: str | None,
        whole_images: bool = False,
        adapter: str | None = None,
    ) -> None:
        self.block_size = block_size
        self.salt, self.adapter = salt, adapter
        self.tenant = NO_TENANT  # its manager's, for its salt
        self._whole_images = whole_images
        self.packed = bytearray()  # its tokens, as little-endian int32
        self._images: tuple[Image, ...] = ()
        self._image_fields: dict[int, bytes] = {}  # by block
        self.append(token_ids, images)
        self._scope = b"" if salt is None else _text_field(b"S", "cache_salt", salt)
        self._scope += b"" if adapter is None else _text_field(b"A", "adapter", adapter)
        self.start(b"")

    def copy(self) -> KeyChain:
        other = copy.copy(self)
        other.packed, other.known = self.packed.copy(), self.known.copy()
        other._image_fields = self._image_fields.copy()
        other._keys_by_lookahead = {n: keys.copy() for n, keys in self._keys_by_lookahead.items()}
        other.hasher = other._new_hasher()
        return other

    def __len__(self) -> int:
        return len(self.packed) // TOKEN_BYTES

    def start(self, root: bytes) -> None:
        """Hangs the chain from `root`, forgetting any keys computed so far."""
        self.root = root
        self.known: list[bytes] = []  # the keys so far, without lookahead
        self._keys_by_lookahead: dict[int, list[bytes]] = {}
        self.hasher = self._new_hasher()

    def _new_hasher(self) -> Hasher:
        """It holds on to the containers that it is given, so they may only change in place."""
        origin = sha256(field(b"R", self.root) + self._scope).digest()
        return Hasher(sha256, self.block_size, self.packed, self._image_fields, origin, self.known)

    def append(self, token_ids: TokenIds, images: Iterable[Image] = ()) -> None:
        tokens, size = pack_tokens(token_ids), self.block_size
        if images := list(images):
            images = _checked(images, len(self), len(self) + len(tokens) // TOKEN_BYTES)
            self._images += tuple(images)
            for image in images:
                fields = _fields_of([image])
                for block in range(image.offset // size, (image.end - 1) // size + 1):
                    self._image_fields[block] = self._image_fields.get(block, b"") + fields
        self.packed += tokens

    def keys(self, num_tokens: int, lookahead: int = 0, start: int = 0) -> list[bytes]:
        """The keys of the full blocks among the first `num_tokens` tokens, from block `start` on.

        With `lookahead`, a key also covers so many tokens after its block, once they are known.
        """
        count = max(0, min(num_tokens, len(self) - lookahead)) // self.block_size
        while len(self.known) < count:  # a loop in C++ would hold up other threads
            self.hasher.hash_next()
        if not lookahead:
            return self.known[start:count]
        keys = self._keys_by_lookahead.setdefault(lookahead, [])
        keys += [self._with_next_tokens(block, lookahead) for block in range(len(keys), count)]
        return keys[start:count]

    def part(self, start: int, end: int) -> tuple[bytes, tuple[Image, ...]]:
        """These tokens as little-endian int32, and the images that they touch."""
        tokens = bytes(self.packed[start * TOKEN_BYTES : end * TOKEN_BYTES])
        return tokens, tuple([i for i in self._images if i.offset < end and start < i.end])

    def _with_next_tokens(self, block: int, count: int) -> bytes:
        start = (block + 1) * self.block_size
        tokens, images = self.part(start, start + count)
        data = field(b"D", self.known[block]) + field(b"T", tokens) + _fields_of(images)
        return sha256(data).digest()

    def boundary(self, position: int) -> int:
        """The last position at or before `position` that splits no image that must be whole."""
        for image in reversed(self._images if self._whole_images else ()):
            if image.offset < position < image.end:
                position = image.offset
        return position


def _checked(images: list[Image], start: int, end: int) -> list[Image]:
    """The images of the tokens from `start` to `end`, in order."""
    for image in images:
        if not isinstance(image, Image):
            raise TypeError(f"images must hold fd_ops.cache.Image objects, got {image!r}")
        if image.end > end:
            raise ValueError(f"{image} ends after the last of the {end} tokens")
        if image.offset < start:
            raise ValueError(f"{image} starts before the new tokens, which start at {start}")
    return sorted(images, key=lambda image: (image.offset, image.length, image.hash))


def _fields_of(images: Iterable[Image]) -> bytes:
    return b"".join(
        field(b"O", struct.pack("<qq", image.offset, image.length))
        + _text_field(b"I", "an image's hash", image.hash)
        for image in images
    )
