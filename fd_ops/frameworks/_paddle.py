"""Paddle tensors."""

from functools import cached_property
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from fd_ops import _native
from fd_ops.devices.device import CPU, Device
from fd_ops.frameworks.base import Accelerator, Framework, Tensor, TensorInfo
from fd_ops.frameworks.calls import DirectCalls
from fd_ops.frameworks.dtypes import numpy_dtype
from fd_ops.paddle_ops.calls import CustomOpCalls

_ILUVATAR = "iluvatar_gpu"


def _place(device: Device) -> Any:
    if device.kind == "cpu":
        return paddle.CPUPlace()
    if device.kind == "iluvatar":
        return paddle.CustomPlace(_ILUVATAR, device.index)
    return (paddle.CUDAPlace if device.kind == "cuda" else paddle.XPUPlace)(device.index)


def _device(place: Any) -> Device:
    if place.is_cpu_place() or place.is_cuda_pinned_place():
        return CPU
    if place.is_gpu_place():
        return Device("cuda", place.gpu_device_id())
    if place.is_xpu_place():
        return Device("xpu", place.xpu_device_id())
    if place.is_custom_place() and place.custom_device_type() == _ILUVATAR:
        return Device("iluvatar", place.custom_device_id())
    raise ValueError(f"the tensor is on {place}, for which fd-ops has no kernels")


class _Cuda(Accelerator):
    def current_stream(self) -> int:
        return paddle.device.current_stream(paddle.CUDAPlace(self.index)).stream_base.raw_stream

    def synchronize(self) -> None:
        paddle.device.synchronize(paddle.CUDAPlace(self.index))

    def empty_cache(self) -> None:
        paddle.device.cuda.empty_cache()

    def memory_allocated(self) -> int:
        return paddle.device.cuda.memory_allocated(self.index)

    def free_memory(self) -> int:
        cached = paddle.device.cuda.memory_reserved(self.index) - self.memory_allocated()
        return paddle.cuda.mem_get_info(self.index)[0] + cached


class _Paddle(Framework):
    name = "paddle"
    tensor_type = paddle.Tensor

    @cached_property
    def _calls(self) -> DirectCalls:
        return CustomOpCalls(self)

    def owns(self, tensor: object) -> bool:
        return isinstance(tensor, paddle.Tensor | paddle.pir.Value)

    def to_numpy(self, tensor: Tensor) -> NDArray[Any]:
        array = np.array(tensor.numpy(), order="C")
        return array.view(numpy_dtype("bfloat16")) if tensor.dtype == paddle.bfloat16 else array

    def describe(self, tensor: Tensor) -> TensorInfo:
        shape = tuple(tensor.shape)
        if 0 not in shape and not tensor._is_initialized():
            raise ValueError("the tensor has a shape but no memory")
        return TensorInfo(
            tensor.data_ptr() or 0,
            shape,
            tuple(tensor.get_strides()),
            str(tensor.dtype).removeprefix("paddle."),
            _device(tensor.place),
        )

    def _device_count(self, kind: str) -> int:
        has_cuda = kind == "cuda" and paddle.is_compiled_with_cuda()
        return paddle.device.cuda.device_count() if has_cuda else 0

    def _accelerator(self, device: Device) -> Accelerator:
        return _Cuda(device.index)

    def _new(self, shape: tuple[int, ...], dtype: str, device: Device, zero: bool) -> Tensor:
        new = paddle.zeros if zero else paddle.empty
        return new(list(shape), dtype, device=_place(device))

    def _adopt(self, array: NDArray[Any], device: Device) -> Tensor:
        if array.dtype == numpy_dtype("bfloat16"):
            array = array.view(np.uint16)  # which is bfloat16 to Paddle
        return paddle.to_tensor(array, place=_place(device))

    def _wrap(
        self, address: int, shape: tuple[int, ...], dtype: str, device: Device, owner: object
    ) -> Tensor:
        capsule = _native.to_dlpack(address, shape, dtype, device.kind, device.index, owner)
        return paddle.from_dlpack(capsule)


FRAMEWORK = _Paddle()
