"""CUDA has kernels for each integer format, head size and kind of tile. These reach them all."""

import pytest

from .cases import BATCHES, INTEGER_FORMATS, MLA_DIM, decode, each
from .test_strided_caches import check_attention, check_write

pytestmark = pytest.mark.cuda

# Heads of 32, 96 and 160 run padded.
FORMATS_AND_SIZES = {
    f"{name}_{dim}": base.but(head_dim=dim)
    for name, base in INTEGER_FORMATS.items()
    for dim in (32, 64, 96, 128, 160, 256, 512)
} | {"int8_mla": INTEGER_FORMATS["int8"].but(head_dim=MLA_DIM)}
TILES = {
    "up_to_8_rows": dict(seqs=decode(1, 1500, 130)),
    "up_to_16_rows": dict(seqs=((4, 4), (3, 700), (2, 129))),
    "many_heads": dict(seqs=decode(900, 3), num_heads=40, num_kv_heads=1),
    "like_drafts": dict(seqs=((1, 900), (15, 200))),
    "wide": dict(seqs=((1, 300), (50, 333)), dtype="float16"),
    "wide_of_one_head": dict(seqs=((70, 200), (2, 40)), num_heads=32, num_kv_heads=1),
}

every_kernel = each("base", FORMATS_AND_SIZES)


@pytest.mark.sanitize
@each("tiles", TILES)
@every_kernel
def test_attention(backend, base, tiles):
    backend.check(base.but(**tiles))


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", ["token_major", "all_layers_in_row", "padded"])
@every_kernel
def test_strided_caches(backend, base, layout):
    check_write(backend, base.but(block_size=16), layout)
    check_attention(backend, base.but(seqs=BATCHES["draft"], block_size=16), layout)
