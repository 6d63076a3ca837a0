"""move_tokens keeps its place among a static graph's reads."""

import numpy as np
import pytest

import fd_ops

paddle = pytest.importorskip("paddle", reason="install paddlepaddle")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:paddle")


def attend_around_two_moves(q, k0, k1, v0, v1, source, target, table, lens):
    before = fd_ops.attention(q, k1, v1, table, lens)
    fd_ops.move_tokens([k0, k1], [v0, v1], source, target)
    fd_ops.move_tokens([k0, k1], [v0, v1], source + 1, target)
    return (
        before,
        fd_ops.attention(q, k0, v0, table, lens),
        fd_ops.attention(q, k1, v1, table, lens),
    )


def inputs():
    rng = np.random.default_rng(0)
    q, caches = rng.standard_normal((1, 2, 64), "f"), rng.standard_normal((4, 2, 1, 16, 64), "f")
    return [q, *caches, np.int32([1, 20]), np.int32([0, 1]), np.int32([[0]]), np.int32([3])]


@pytest.mark.parametrize("mode", ["ast", "sot", "saved"])
def test_a_static_graph_gives_what_numpy_gives(mode, tmp_path):
    arrays = inputs()
    tensors = [paddle.to_tensor(array) for array in arrays]
    specs = [paddle.static.InputSpec.from_tensor(t, f"x{i}") for i, t in enumerate(tensors)]
    function = paddle.jit.to_static(attend_around_two_moves, specs, full_graph=mode != "sot")
    if mode == "saved":
        paddle.jit.save(function, str(tmp_path / "model"))
        function = paddle.jit.load(str(tmp_path / "model"))
    got, want = function(*tensors), attend_around_two_moves(*arrays)
    for tensor, array in zip([*got, *tensors], [*want, *arrays], strict=True):
        assert np.array_equal(tensor.numpy(), array)
