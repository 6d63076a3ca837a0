"""One step on the device: plan once, then write and attend in each layer."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import fd_ops
from fd_ops.cache import KVCache
from runner.config.schema import ModelShape
from runner.engine.batch import Indices


class LayerHook:
    """Host work around each layer's cache write, for one step. Such a step is never a graph."""

    def before_write(self, layer: int) -> None:
        """Called before anything of this step touches the layer's cache."""

    def after_write(self, layer: int) -> None:
        """Called once the layer's write is queued on the current stream."""


@dataclass(frozen=True, eq=False)
class AttentionSetup:
    """What stays the same from step to step."""

    cache: KVCache
    shape: ModelShape
    cos_sin: Any
    deterministic: bool


class Step:
    """What a computation sees of a batch. A given `plan` is refreshed in place."""

    def __init__(
        self,
        setup: AttentionSetup,
        indices: Indices,
        hooks: Iterable[LayerHook] = (),
        plan: fd_ops.AttentionPlan | None = None,
    ) -> None:
        self.indices = indices
        self.plan = plan
        self._setup = setup
        self._hooks = tuple(hooks)
        self._planned = False

    def attend(self, layer: int, q: Any, k: Any, v: Any) -> Any:
        """Rotate `q` in place, store `k` and `v`, and attend; all are `[tokens, heads, dim]`."""
        setup, indices, cache = self._setup, self.indices, self._setup.cache[layer]
        cache_format = setup.cache.layout.group_of(layer).cache_format
        storage = dict(k_scale=cache.k_scale, v_scale=cache.v_scale, cache_format=cache_format)
        for hook in self._hooks:
            hook.before_write(layer)
        fd_ops.write_cache(
            k,
            v,
            cache.k_cache,
            cache.v_cache,
            indices.slots,
            q=q,
            positions=indices.positions,
            cos_sin=setup.cos_sin,
            rope_style=setup.shape.rope_style,
            **storage,
        )
        for hook in self._hooks:
            hook.after_write(layer)
        tensors = (q, cache.k_cache, cache.v_cache, indices.block_table, indices.seq_lens)
        options: dict[str, Any] = storage | {
            "cu_seqlens_q": indices.cu_seqlens_q,
            "v_head_dim": setup.shape.v_head_dim,
            "deterministic": setup.deterministic,
        }
        if not self._planned:
            self.plan = fd_ops.plan_attention(*tensors, plan=self.plan, **options)
            self._planned = True
        return fd_ops.attention(*tensors, plan=self.plan, **options)
