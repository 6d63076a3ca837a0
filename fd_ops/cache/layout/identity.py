"""What a block's bytes depend on besides tokens and weights, written from named fields.

Stored blocks are found by these texts, and peers compare them, so they must never change. A new
field of `LayerGroup` may appear in them only where it differs from its default.
"""

from fd_ops.cache.layout.group import LayerGroup
from fd_ops.cache.layout.layout import CacheLayout
from fd_ops.runtime.formats import CacheFormat

_PAGE = ("num_kv_heads", "head_dim", "block_size", "dtype", "scale_dtype", "mla")


def describe_layout(layout: CacheLayout) -> dict[str, str]:
    """The fields in which two caches must agree to exchange blocks. Block counts are left out."""
    if _is_uniform(layout):
        counts = {"num_layers": layout.num_layers, "num_draft_layers": layout.num_draft_layers}
        return {name: str(count) for name, count in counts.items()} | _page(layout.groups[0])
    terms = {"groups": ", ".join(group.name for group in layout.groups)}
    for group in layout.groups:
        terms |= {f"{group.name}.{name}": value for name, value in _fields(group).items()}
    return terms


def describe_stored(layout: CacheLayout, group: LayerGroup, rank: int, num_ranks: int) -> str:
    """The part of a stored block's key that stands for its group."""
    ranks = f"rank={rank}/{num_ranks}"
    groups = sorted(layout.groups, key=lambda each: (each.layers[0], each.specs()[0].kind))
    layout = CacheLayout.from_groups(groups, layout.uncached_layers)
    if _is_uniform(layout):
        text = (
            f"layers={layout.num_layers} heads={group.num_kv_heads} head_dim={group.head_dim} "
            f"block_size={group.block_size} dtype={group.dtype} scales={group.scale_dtype} "
            f"mla={group.mla:d} {ranks}"
        )
        return text + (f" draft_layers={len(group.layers)}" if group.rule.optional else "")
    # A layer's keys and values depend on what the layers before it kept, and how exactly.
    model = layout._select(optional=False)
    texts = (" ".join(map("=".join, _fields(each).items())) for each in (group, *model))
    return "; ".join([*texts, ranks])


def _page(group: LayerGroup) -> dict[str, str]:
    return {name: str(getattr(group, name)) for name in _PAGE}


def _fields(group: LayerGroup) -> dict[str, str]:
    return {
        "layers": ",".join(map(str, group.layers)),
        "rule": group.rule.name,
        "cache_format": CacheFormat.named(group.cache_format).name,
        **_page(group),
        **{name: text for name, text in _unusual(group).items() if text},
    }


def _unusual(group: LayerGroup) -> dict[str, str]:
    tensors = (f"{t.name}:{t.dtype}{list(t.shape)}@{t.layers}" for t in group.tensors)
    return {
        "v_head_dim": str(group.v_head_dim or ""),
        "tensors": ",".join(tensors),
        "borrowers": ",".join(f"{a}:{b}" for a, b in sorted(group.borrowers.items())),
    }


def _is_uniform(layout: CacheLayout) -> bool:
    """Whether `CacheLayout`'s constructor can describe it, block counts and names aside."""
    first = layout.groups[0]
    if not first.num_kv_heads or CacheFormat.named(first.cache_format).rotated:
        return False
    page = {name: getattr(first, name) for name in _PAGE}
    uniform = CacheLayout(
        num_layers=layout.num_layers, num_draft_layers=layout.num_draft_layers, num_blocks=1, **page
    )
    return list(map(_fields, layout.groups)) == list(map(_fields, uniform.groups))
