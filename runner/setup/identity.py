"""What stored and transferred blocks are tied to. A change here orphans every stored block."""

import hashlib
import json
from pathlib import Path

from runner.models.model import Model

_REPLAY_WEIGHTS = "replay 1"  # change it with anything that changes replay's activations
_SHAPE = "num_layers num_heads num_kv_heads head_dim v_head_dim rotary_dim"
_ROPE = "rope_style rope_theta rope_scaling"
_DECODER = "hidden_size intermediate_size vocab_size max_position norm_eps"
_FLAGS = "tied_embeddings qk_norm qkv_bias output_bias mlp_bias"


def model_identity(model: Model, dtype: str, deterministic: bool) -> str:
    """All that K and V depend on besides the tokens, the cache's layout and the rank."""
    shape = _named(model.shape, f"{_SHAPE} {_ROPE}")
    identity = {"shape": shape, "dtype": dtype, "exact": deterministic, "weights": _REPLAY_WEIGHTS}
    if model.checkpoint is not None and model.decoder is not None:
        files = model.checkpoint.tensors
        # By content: fine-tuning in place keeps the name, and a copy elsewhere should still hit.
        identity["weights"] = [_digest(path) for path in files]
        identity["decoder"] = _named(model.decoder, f"{_DECODER} {_FLAGS}")
        stale = [sorted(name for name in used if not used[name]) for used in files.values()]
        if any(stale):
            identity["stale"] = stale
    return json.dumps(identity, sort_keys=True)


def _named(source: object, names: str) -> dict[str, object]:
    return {name: getattr(source, name) for name in names.split()}


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()
