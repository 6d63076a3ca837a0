"""Swaps in stages: runs of layers that can be used before the rest has moved."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from fd_ops.runtime.blocks import BlockArray, CopyGroup, share_memory
from fd_ops.runtime.devices import Device
from fd_ops.runtime.memory import Route
from fd_ops.runtime.streams import Event, Stream

# A stage costs the caller 6 us, and an H100's link takes 80 us for this much.
_MIN_STAGE_BYTES = 4 << 20


class Layers:
    """The sizes of a cache's layers, in groups that each have block ids of their own."""

    def __init__(self, groups: Sequence[Sequence[Sequence[BlockArray]]]) -> None:
        layers = [layer for group in groups for layer in group]
        self.tensors_before = [0, *itertools.accumulate(map(len, layers))]
        self._block_bytes = [
            [sum(tensor.block_bytes for tensor in layer) for layer in group] for group in groups
        ]
        self._share_memory = share_memory(layers)

    def __len__(self) -> int:
        return len(self.tensors_before) - 1

    def stage_ends(self, num_blocks: Sequence[int]) -> list[int]:
        """The layer after each stage of a swap that moves so many blocks of each group."""
        if self._share_memory:  # one layer's blocks may still be moving as another's
            return [len(self)]
        ends, open_bytes, layer = [], 0, 0
        for count, sizes in zip(num_blocks, self._block_bytes, strict=True):
            for size in sizes:
                if open_bytes >= _MIN_STAGE_BYTES and count * size:
                    ends.append(layer)
                    open_bytes = 0
                open_bytes += count * size
                layer += 1
        return [*ends, layer]


class Direction:
    """One way over the host link. Its swaps run in turn on `stream`."""

    def __init__(
        self, layers: Layers, device: Device, route: Route, names: tuple[str, str]
    ) -> None:
        self.stream = Stream.create(device)
        self._watcher = Stream.create(device)  # records the events of a launch that still runs
        self._layers = layers
        self._route = route
        self._names = names

    def copy(self, groups: Sequence[CopyGroup], after: Sequence[Sequence[Event]]) -> list[Event]:
        """Returns the same event for each layer. The copy follows all the events in `after`."""
        return [self._launch(groups, after, len(self._layers))] * len(self._layers)

    def copy_by_layer(
        self, groups: Sequence[CopyGroup], after: Sequence[Sequence[Event]]
    ) -> list[Event]:
        """Returns each layer's event. A layer moves after its event in each list of `after`.

        A bad id moves no layer at all.
        """
        ends = self._layers.stage_ends([len(src_ids) for _, src_ids, _ in groups])
        if len(ends) == 1 or not self.stream.asynchronous:
            return self.copy(groups, after)
        stages = self._launch_stages(groups, after, ends)
        lengths = (end - start for start, end in itertools.pairwise([0, *ends]))
        return [event for event, n in zip(stages, lengths, strict=True) for _ in range(n)]

    def _launch_stages(
        self, groups: Sequence[CopyGroup], after: Sequence[Sequence[Event]], ends: list[int]
    ) -> list[Event]:
        if all(events[0] is events[-1] for events in after):  # no stages to keep in step with
            for events in after:
                self.stream.wait(events[-1])
            if stages := self._launch_once(groups, ends):
                return stages
        return self._launch_each(groups, after, ends)

    def _launch(
        self, groups: Sequence[CopyGroup], after: Sequence[Sequence[Event]], end: int
    ) -> Event:
        for events in after:
            self.stream.wait(events[end - 1])
        self.stream.copy(self._route, groups, self._names)
        return self.stream.record()

    def _launch_once(self, groups: Sequence[CopyGroup], ends: list[int]) -> list[Event]:
        """Empty, with nothing done, if the device cannot report on a running copy."""
        stream, tensor_ends = self.stream, [self._layers.tensors_before[end] for end in ends]
        queues = stream.device.index, stream.handle, self._watcher.handle
        handles = stream.memory.copy_in_stages(
            *queues, tensor_ends, self._route, groups, *self._names
        )
        return [Event(stream, handle) for handle in handles]

    def _launch_each(
        self, groups: Sequence[CopyGroup], after: Sequence[Sequence[Event]], ends: list[int]
    ) -> list[Event]:
        self.stream.memory.check_copy(groups, *self._names)
        before = self._layers.tensors_before
        return [
            self._launch(_slice_tensors(groups, before[start], before[end]), after, end)
            for start, end in itertools.pairwise([0, *ends])
        ]


def _slice_tensors(groups: Sequence[CopyGroup], start: int, end: int) -> list[CopyGroup]:
    """The part of a copy for the tensors from `start` to `end`, counted through all groups."""
    parts = []
    for table, src_ids, dst_ids in groups:
        if len(rows := table[max(start, 0) : max(end, 0)]):
            parts.append((rows, src_ids, dst_ids))
        start, end = start - len(table), end - len(table)
    return parts
