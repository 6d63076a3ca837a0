"""Streams and events that no framework owns. On a device without them, work is done on return."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from fd_ops.runtime.blocks import CopyGroup
from fd_ops.runtime.devices import Device
from fd_ops.runtime.frameworks import Framework
from fd_ops.runtime.memory import Route, memory_of


def _release_with(holder: object, release: Any, *arguments: int) -> None:
    # Not at exit: the driver may be gone by then, and takes its streams and events with it.
    weakref.finalize(holder, release, *arguments).atexit = False


class Stream:
    """A queue of work on `device`, given by its raw handle."""

    def __init__(self, device: Device, handle: int) -> None:
        self.device = device
        self.handle = handle
        self.memory = memory_of(device.kind)
        self.asynchronous: bool = self.memory.has("stream_create")

    @classmethod
    def create(cls, device: Device) -> Stream:
        stream = cls(device, 0)
        if stream.asynchronous:
            stream.handle = stream.memory.stream_create(device.index)
            _release_with(stream, stream.memory.stream_destroy, device.index, stream.handle)
        return stream

    @classmethod
    def current(cls, framework: Framework, device: Device) -> Stream:
        return cls(device, framework.current_stream(device))

    def copy(self, route: Route, groups: Sequence[CopyGroup], names: tuple[str, str]) -> None:
        """One launch. Errors call the source and destination ids by `names`."""
        self.memory.copy_blocks(self.device.index, self.handle, route, groups, *names)

    def record(self) -> Event:
        """An event that completes with the work queued so far."""
        if self.asynchronous:
            return Event(self, self.memory.event_record(self.device.index, self.handle))
        self.synchronize()
        return Event(self, 0)

    def wait(self, event: Event) -> None:
        """Holds back later work on this stream, and not the caller."""
        if event.handle:
            self.memory.event_wait(self.device.index, self.handle, event.handle)

    def synchronize(self) -> None:
        if self.memory.has("synchronize"):
            self.memory.synchronize(self.device.index, self.handle)


class Event:
    """Owns the event `handle` of the stream's device. The handle 0 is complete."""

    def __init__(self, stream: Stream, handle: int) -> None:
        self._memory = stream.memory
        self._index = stream.device.index
        self.handle = handle
        if handle:
            _release_with(self, self._memory.event_destroy, self._index, handle)

    def done(self) -> bool:
        return not self.handle or bool(self._memory.event_query(self._index, self.handle))

    def synchronize(self) -> None:
        if self.handle:
            self._memory.event_synchronize(self._index, self.handle)
