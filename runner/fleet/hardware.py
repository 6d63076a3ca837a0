"""Cards and the sizes of models, and the rates that follow from the two."""

import math
from typing import NamedTuple

from fd_ops.cache import read_model_spec
from runner.config.schema import FleetTask
from runner.errors import RunnerError
from runner.files.objects import Object
from runner.models.hf_config import EXPERT_KEYS, decoder_config, read_config
from runner.models.model import Model
from runner.models.weights import HEAD, weight_shapes
from runner.report.timing import Rates


class Card(NamedTuple):
    """As its maker specifies it."""

    memory_gb: float
    gb_per_s: float
    tflops: float  # of dense bfloat16
    pcie_generation: int

    @property
    def host_gb_per_s(self) -> float:
        return _PCIE_5_GB_PER_S * 2.0 ** (self.pcie_generation - 5)


CARDS = {
    "h100": Card(80, 3350, 989, 5),
    "h200": Card(141, 4800, 989, 5),
    "a100": Card(80, 2039, 312, 4),
    "l40s": Card(48, 864, 362, 4),
    "l4": Card(24, 300, 121, 4),
}
# Near what our kernels and swaps reach on an H100. Other cards and the weights are taken to match.
_BANDWIDTH_SHARE = 3100 / CARDS["h100"].gb_per_s
_COMPUTE_SHARE = 600 / CARDS["h100"].tflops
_PCIE_5_GB_PER_S = 55
_OVERHEAD_S = 1e-3  # assumed, for a step's scheduling, small kernels and sampling


class Weights(NamedTuple):
    params_b: float
    active_params_b: float  # those that one token uses
    bits: float = 16

    @property
    def gb(self) -> float:
        return self.params_b * self.bits / 8

    @property
    def active_share(self) -> float:
        return self.active_params_b / self.params_b

    def per_rank(self, num_ranks: int) -> "Weights":
        return Weights(self.params_b / num_ranks, self.active_params_b / num_ranks, self.bits)

    def __str__(self) -> str:
        active = f", {self.active_params_b:.3g} billion active" * (self.active_share < 1)
        return f"{self.params_b:.4g} billion parameters of {self.bits:g} bits{active}"


_PRESETS = {
    "deepseek-v3": Weights(671, 37, 8),
    "deepseek-v3.2": Weights(671, 37, 8),
    "ernie-4.5-0.3b": Weights(0.36, 0.36),
    "ernie-4.5-21b": Weights(21, 3),
    "ernie-4.5-300b": Weights(300, 47),
    "gemma-4-31b": Weights(30.7, 30.7),
    "gpt-oss-120b": Weights(117, 5.1, 4.5),
    "llama-3.1-8b": Weights(8, 8),
    "qwen3-8b": Weights(8.2, 8.2),
    "qwen3.5-35b": Weights(35, 3),
    "smollm2-135m": Weights(0.135, 0.135),
}


def model_weights(task: FleetTask, model: Model) -> Weights:
    """What the task states of them, and the rest from the preset or the checkpoint."""
    if model.checkpoint is not None:
        known = _checkpoint_weights(task, model, read_config(model.checkpoint.config_path))
    elif model.name in _PRESETS:
        known = _PRESETS[model.name]
    elif task.params_b is None:
        raise _size_unknown(model)
    else:
        known = Weights(task.params_b, task.params_b)
    total = task.params_b or known.params_b
    active = task.active_params_b or (known.active_params_b if known.active_share < 1 else total)
    if active > total:
        raise RunnerError(f"task.active_params_b={active:g}: the model has {total:g}")
    return Weights(total, active, task.weight_bits or known.bits)


def _checkpoint_weights(task: FleetTask, model: Model, values: Object) -> Weights:
    total = task.params_b or _count_dense(model, values) / 1e9
    if task.active_params_b is None and any(map(values.get, EXPERT_KEYS)):
        raise RunnerError(
            f"{model.setting}: has experts; set task.active_params_b to the billions of "
            "parameters that one token uses"
        )
    if task.weight_bits is None and values.get("quantization_config"):
        raise RunnerError(f"{model.setting}: its weights are quantised; set task.weight_bits")
    return Weights(total, total)


def _count_dense(model: Model, values: Object) -> int:
    values = values | {"quantization_config": None}  # it does not change the count
    try:
        decoder = decoder_config(values, spec := read_model_spec(values))
    except ValueError as error:
        raise _size_unknown(model) from error
    shapes = weight_shapes(spec, decoder)
    return sum(map(math.prod, shapes.values())) - decoder.tied_embeddings * math.prod(shapes[HEAD])


def _size_unknown(model: Model) -> RunnerError:
    return RunnerError(
        f"{model.setting}: its size is not known; set task.params_b to its parameters in billions, "
        "and task.active_params_b if it has experts"
    )


def preset_rates(card: Card, weights: Weights) -> Rates:
    """A step reads the weights that it uses, and a token takes two operations for each."""
    gb_per_s, tflops = card.gb_per_s * _BANDWIDTH_SHARE, card.tflops * _COMPUTE_SHARE
    read_s, token_s = weights.gb / gb_per_s, 2e-3 * weights.active_params_b / tflops
    return Rates(
        prefill_step_s=_OVERHEAD_S + read_s,
        prefill_tokens_per_s=1 / token_s,
        prefill_tflops=tflops,
        decode_step_s=_OVERHEAD_S + read_s * weights.active_share,
        decode_sequence_s=token_s,
        decode_gb_per_s=gb_per_s,
        decode_experts_s=read_s * (1 - weights.active_share),
        active_share=weights.active_share,
    )
