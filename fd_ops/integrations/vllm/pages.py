"""vLLM's pages as the ops' tensors.

A layer's cache is one view `[blocks, heads, tokens, row]`, in any order in memory. A row holds K
and then V. With FP8 their float32 scales follow, and K and V each start at a multiple of 16 bytes.
All that belongs to a token is in its row, so whatever copies or splits pages keeps working.
"""

import torch
from vllm.utils.math_utils import round_up

FP8 = "fp8_per_token_head"
_ALIGNMENT = 16
_SCALE_BYTES = 4


def fp8_row_bytes(head_dim: int, v_head_dim: int) -> int:
    return round_up(round_up(head_dim, _ALIGNMENT) + v_head_dim + 2 * _SCALE_BYTES, _ALIGNMENT)


def split(pages: torch.Tensor, head_dim: int, v_head_dim: int) -> dict[str, torch.Tensor | None]:
    """Views of `pages`, by the ops' argument names. MLA has no V, and a `v_head_dim` of 0."""
    if pages.element_size() > 1:
        k, v = pages.split_with_sizes((head_dim, v_head_dim), -1)
        return {"k_cache": k, "v_cache": v if v_head_dim else None}
    v_start = round_up(head_dim, _ALIGNMENT)
    v_end = v_start + v_head_dim
    k_scale, v_scale = pages[..., v_end : v_end + 2 * _SCALE_BYTES].view(torch.float32).unbind(-1)
    views = {"k_cache": pages[..., :head_dim], "v_cache": None, "k_scale": k_scale}
    if v_head_dim:
        views |= {"v_cache": pages[..., v_start:v_end], "v_scale": v_scale}
    return views
