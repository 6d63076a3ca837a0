import os

import pytest

from fd_ops import devices, frameworks
from tests import stand_in

from .backend import Backend


def pytest_itemcollected(item):
    """Of the CPU's other kernel sets, a quick run takes the subset that reaches every kernel."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    main = next(name for name in devices.kernel_sets("cpu") if name != "avx512_bf16")
    other = params.get("device") == "cpu" and params.get("kernels", main) != main
    if other and not item.get_closest_marker("sanitize"):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(params=frameworks.NAMES)
def framework(request):
    pytest.importorskip(request.param, reason=f"install {request.param} to test it")
    return frameworks.get(request.param)


@pytest.fixture
def backend(device, kernels):
    """Each kernel set of each device."""
    yield Backend(stand_in.op_framework(device.kind), device)
    if device.kind == "cuda":
        leave_cuda_clean()


def leave_cuda_clean():
    """Keeps one test's fault from failing the tests after it."""
    import torch

    import fd_ops

    try:
        torch.cuda.synchronize()
    except RuntimeError as fault:
        # The context is lost for good. A parallel worker is replaced; a lone process has to stop.
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)
        pytest.exit(f"the CUDA context is lost: {fault}")
    fd_ops.check_errors(torch.empty(1, device="cuda"))
