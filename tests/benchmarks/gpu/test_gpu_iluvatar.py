"""The Iluvatar kernels on an NVIDIA card: pytest FILE --device iluvatar --stand-in=LIBRARY.

They say nothing of an Iluvatar card's speed, only that the source does not waste its memory's.
"""

import pytest
import torch

import fd_ops
from fd_ops import frameworks

from .data import Step, worst_error
from .timing import Graph, gpu_benchmark, race
from .workloads import REFERENCE

pytestmark = gpu_benchmark

TOLERANCE = 0.005
LIMITS_US = {"b64x4k": 678}  # half the speed at which an H100 reads those bytes


@pytest.mark.parametrize("name", ["b64x4k", "b64x4k_fp8", "b1x32k", "b8x2k", "prefill4x4k"])
@pytest.mark.parametrize("device", ["iluvatar"], indirect=True)
def test_iluvatar_source(benchmark, pytestconfig, device, name):
    if not pytestconfig.getoption("stand_in") or not torch.cuda.is_available():
        pytest.skip("needs --stand-in with nvcc's build of csrc/iluvatar")
    step, kind = Step(REFERENCE[name].but(block_size=16), 4), frameworks.get("stand-in").tensor_type

    def posing(arguments):
        return {k: v.as_subclass(kind) if torch.is_tensor(v) else v for k, v in arguments.items()}

    batch, layers = posing(step.arguments()), [posing(layer.arguments()) for layer in step.layers]
    ours = Graph(lambda layer: fd_ops.attention(**batch, **layer), layers)
    race(benchmark, ours)
    fd_ops.check_errors(batch["q"])
    error = worst_error(ours.result.as_subclass(torch.Tensor), step.expected())
    benchmark.extra_info.update(error=error, limit_us=LIMITS_US.get(name))
    assert error <= TOLERANCE
