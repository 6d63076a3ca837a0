"""task=capacity: the hit ratio at each cache size, from the real manager without tensors."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from fd_ops.cache import CacheLayout, CacheManager
from fd_ops.cache.display import format_bytes
from fd_ops.cache.manager.mover import Tiers
from runner.config.schema import CapacityTask, Config, DeviceConfig
from runner.errors import RunnerError, warn
from runner.models.model import resolve_model
from runner.report.capacity import CapacityPoint, CapacityResult
from runner.report.progress import progress
from runner.setup.limits import check_features
from runner.setup.placement import model_dtype
from runner.setup.sizing import cache_layout
from runner.setup.tiers import GIB, host_blocks
from runner.workload.reader import read_requests
from runner.workload.request import Request
from runner.workload.survey import Survey, survey_workload
from runner.workload.tokenizer import Tokenizer, tokenizer_for

_NOT_SIMULATED = {
    "memory_fraction": "give its sizes as task.gib",
    "disk_path": "cache.host_gib simulates a lower tier",
    "mooncake_master": "cache.host_gib simulates a lower tier",
    "attach": "use task=replay",
}


def capacity(config: Config) -> CapacityResult:
    for key, hint in _NOT_SIMULATED.items():
        if value := getattr(config.cache, key):
            raise RunnerError(f"cache.{key}={value}: task=capacity allocates no cache; {hint}")
    _warn_of_unused_device(config.device)
    if config.device.kind != "auto":
        check_features(config, config.device.kind)
    model = resolve_model(config)
    layout = cache_layout(config, model.shape, model_dtype(config, "cpu"), 1)
    sizes, num_host_blocks = _given_sizes(config, layout), host_blocks(config.cache, layout)
    tokenizer = tokenizer_for(model.checkpoint)
    survey = survey_workload(config, tokenizer, None)
    points: list[CapacityPoint] = []
    for size in sizes or [None]:
        point, whole = _simulate(config, layout, tokenizer, survey, size)
        if whole or not points:  # after Ctrl-C: the sizes that were done, or the first one so far
            points.append(point)
        if not whole:
            break
    return CapacityResult(
        task=config.task.name,
        model=model.name,
        status="ok" if whole else "interrupted",
        cache_dtype=config.cache.dtype,
        block_size=layout.block_size,
        eviction=config.cache.eviction,
        num_host_blocks=num_host_blocks,
        cache_bytes=points[-1].cache_bytes,
        hit_token_ratio=points[-1].hit_token_ratio,
        prefix_cache=points[-1].prefix_cache,
        sizes=points,
    )


def _warn_of_unused_device(device: DeviceConfig) -> None:
    unused = "is not used: task=capacity runs nothing on a device"
    if device.index:
        warn(f"device.index={device.index} {unused}")
    if device.cuda_graphs is not None:
        warn(f"device.cuda_graphs={str(device.cuda_graphs).lower()} {unused}")


def _given_sizes(config: Config, layout: CacheLayout) -> Sequence[int | None]:
    task = config.task
    assert isinstance(task, CapacityTask)
    single = config.cache.num_blocks
    if sum(given is not None for given in (single, task.num_blocks, task.gib)) > 1:
        raise RunnerError("cache.num_blocks, task.num_blocks and task.gib exclude each other")
    if task.gib is None:
        return sorted(set(task.num_blocks or ([single] if single else [])))
    if min(task.gib) * GIB < layout.nbytes:
        raise RunnerError(f"task.gib={task.gib}: one block takes {format_bytes(layout.nbytes)}")
    return sorted({layout.fit(int(gib * GIB)).num_blocks for gib in task.gib})


def _simulate(
    config: Config, layout: CacheLayout, tokenizer: Tokenizer, survey: Survey, size: int | None
) -> tuple[CapacityPoint, bool]:
    """The figures with `size` blocks, or with no eviction, and whether they cover every request."""
    most = survey.total_blocks  # more blocks would change nothing, and cost memory
    num_host_blocks = min(host_blocks(config.cache, layout), most)
    manager = CacheManager(
        min(size or most, most),
        layout.block_size,
        tiers=Tiers(num_host_blocks) if num_host_blocks else None,
        **config.cache.manager_options,
    )
    title = f"capacity, {size:,} blocks" if size else "capacity"
    prompt_tokens = oversized = done = 0
    with suppress(KeyboardInterrupt), progress(title, survey.num_requests) as advance:
        for request in read_requests(config.workload, tokenizer, quiet=True):
            prompt_tokens += len(request.token_ids)
            oversized += not _serve(manager, request)
            advance(done := done + 1)
    stats = manager.stats()
    size = size or min(most, manager.usage().cached + -(-survey.longest // layout.block_size))
    point = CapacityPoint(
        num_blocks=size,
        cache_bytes=replace(layout, num_blocks=size).nbytes,
        hit_token_ratio=stats.cached_tokens / max(prompt_tokens, 1),
        oversized_requests=oversized,
        prefix_cache=stats,
    )
    return point, done == survey.num_requests


def _serve(manager: CacheManager, request: Request) -> bool:
    """False if the prompt is larger than the cache."""
    tokens = request.token_ids
    if len(tokens) > manager.num_blocks * manager.block_size:
        return False
    lease = manager.match(tokens, images=request.images, cache_salt=request.cache_salt)
    manager.allocate(lease, len(tokens))
    manager.commit(lease, len(tokens))
    manager.release(lease)
    return True
