"""The configured model: a preset's shape, or a checkpoint's."""

from dataclasses import dataclass, fields, replace

from fd_ops.cache import heads_per_rank
from runner.config.schema import Config, ModelShape, ParallelConfig
from runner.errors import RunnerError, blaming
from runner.models.checkpoint import Checkpoint
from runner.models.hf_config import DecoderConfig, decoder_config, model_shape, read_config
from runner.models.rope import rope_frequencies


@dataclass(frozen=True)
class Model:
    name: str
    shape: ModelShape  # with this rank's heads
    checkpoint: Checkpoint | None = None
    decoder: DecoderConfig | None = None  # only for a task that runs the weights

    def blame(self, key: str) -> str:
        """The override to name when a value of the shape is refused."""
        setting = f"{key}={getattr(self.shape, key)}"
        return f"model.path={self.name} has {setting}" if self.checkpoint else f"model.{setting}"


def resolve_model(config: Config) -> Model:
    """Reads config.json, if there is a checkpoint, and nothing else of it."""
    preset, real = config.model, config.task.real_model
    source = preset.path or (preset.hub_name if real else None)
    if real and source is None:
        raise RunnerError(f"model={preset.name} has no dense checkpoint to run; set model.path")
    if real and config.parallel.tensor_parallel_size > 1:
        raise RunnerError(
            f"parallel.tensor_parallel_size={config.parallel.tensor_parallel_size}: "
            "one rank's heads alone cannot generate; use task=replay"
        )
    if source is None:
        shape = ModelShape(**{item.name: getattr(preset, item.name) for item in fields(ModelShape)})
        model = Model(preset.name, shape)
    else:
        checkpoint = Checkpoint(source)
        values = read_config(checkpoint.config_path)
        with blaming(checkpoint.config_path, RunnerError):
            shape = model_shape(values)
            model = Model(source, shape, checkpoint, decoder_config(values) if real else None)
    _check_shape(model)
    return replace(model, shape=_rank_share(model.shape, config.parallel))


def _check_shape(model: Model) -> None:
    shape = model.shape
    if shape.num_heads % shape.num_kv_heads:
        raise RunnerError(f"{model.blame('num_kv_heads')}: must divide {shape.num_heads} heads")
    if (shape.rotary_dim or 0) > shape.head_dim:
        raise RunnerError(f"{model.blame('rotary_dim')}: exceeds head_dim {shape.head_dim}")
    if model.decoder and shape.rotary_dim != shape.head_dim:
        raise RunnerError(f"{model.blame('rotary_dim')}: these models turn the whole head")
    with blaming("model.rope_scaling"):
        rope_frequencies(shape)


def _rank_share(shape: ModelShape, parallel: ParallelConfig) -> ModelShape:
    size = parallel.tensor_parallel_size
    if parallel.rank >= size:
        raise RunnerError(
            f"parallel.rank={parallel.rank}: must be below parallel.tensor_parallel_size={size}"
        )
    with blaming(f"parallel.tensor_parallel_size={size}"):
        num_heads, num_kv_heads = heads_per_rank(shape.num_heads, shape.num_kv_heads, size)
    return replace(shape, num_heads=num_heads, num_kv_heads=num_kv_heads)
