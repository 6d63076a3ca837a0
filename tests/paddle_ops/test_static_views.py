"""A static graph would work on a copy of a view, so a view is refused, and nothing is written."""

import contextlib

import pytest

import fd_ops

paddle = pytest.importorskip("paddle", reason="install paddlepaddle")

both_tracers = pytest.mark.parametrize("full_graph", [True, False], ids=["ast", "sot"])
CACHE = [2, 1, 16, 64]


@pytest.fixture(autouse=True)
def every_graph_is_static():
    """By default the bytecode tracer runs a graph as small as these in dynamic mode."""
    from paddle.jit.sot.utils import min_graph_size_guard

    with min_graph_size_guard(0):
        yield


@contextlib.contextmanager
def refused(message, memory):
    from paddle.jit.sot.utils import InnerError  # in which the bytecode tracer wraps an error

    before = memory.numpy().copy()
    with pytest.raises((ValueError, InnerError), match=message):
        yield
    assert (memory.numpy() == before).all()


def batch(k_cache):
    """A query or key, and a table and lengths that lead to slot 0."""
    table = paddle.zeros([1, 1], "int32")
    return paddle.ones([1, 1, 64], k_cache.dtype), table, paddle.ones([1], "int32")


def write(k_cache, v_cache):
    k, table, lens = batch(k_cache)
    fd_ops.write_cache(k, k, k_cache, v_cache, table[0])
    return fd_ops.attention(k, k_cache, v_cache, table, lens)


def read(k_cache, v_cache):
    q, table, lens = batch(k_cache)
    return fd_ops.attention(q, k_cache, v_cache, table, lens)


def move(k_cache, v_cache):
    _, table, lens = batch(k_cache)
    fd_ops.move_tokens([k_cache], [v_cache], lens, table[0])
    return lens + 1


def write_in_a_branch(k_cache, v_cache):
    k, table, lens = batch(k_cache)
    if lens[0] > 0:
        fd_ops.write_cache(k, k, k_cache, v_cache, table[0])
    return lens + 1


def write_detached(k_cache, v_cache):
    return write(k_cache, v_cache.detach())


def write_after_assignment(k_cache, v_cache):
    v_cache[1] = 0
    return write(k_cache, v_cache)


def pages():
    return paddle.rand([2, 2, *CACHE[1:]])


@both_tracers
@pytest.mark.parametrize("function", [write, read, move, write_in_a_branch])
def test_an_argument_is_checked_on_every_call(function, full_graph):
    traced, pool = paddle.jit.to_static(function, full_graph=full_graph), pages()
    name = "one of the caches or scales" if function is move else "v_cache"
    for _ in range(2):
        with refused(f"{name} is a strided view, which a static graph copies", pool):
            traced(paddle.zeros(CACHE), pool[:, 1])
        traced(paddle.zeros(CACHE), paddle.zeros(CACHE))


@pytest.mark.parametrize("function", [write_detached, write_after_assignment])
def test_an_argument_is_followed_through_ops_that_keep_its_memory(function):
    traced, pool, v_cache = (
        paddle.jit.to_static(function, full_graph=True),
        pages(),
        paddle.zeros(CACHE),
    )
    with refused("v_cache is a strided view", pool):
        traced(paddle.zeros(CACHE), pool[:, 1])
    traced(paddle.zeros(CACHE), v_cache)
    assert v_cache.sum() == 64


@both_tracers
def test_the_cache_is_found_among_nested_and_repeated_arguments(full_graph):
    def step(gain, x, same, caches):
        return write(caches["z"][0], caches["a"]) * gain + (x + same).sum()

    traced, pool = paddle.jit.to_static(step, full_graph=full_graph), pages()
    view, k_cache = pool[:, 0], paddle.zeros(CACHE)
    with refused("k_cache is a strided view", pool):
        traced(2, view, view, {"z": [pool[:, 1], None], "a": paddle.zeros(CACHE)})
    traced(2, view, view, {"z": [k_cache, None], "a": paddle.zeros(CACHE)})
    assert k_cache.sum() == 64


@both_tracers
def test_a_view_that_a_layer_holds(full_graph):
    pool = pages()

    class Layer(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.k_cache = pool[:, 0]

        def forward(self, options, v_cache):
            return write(self.k_cache, v_cache) * options["gain"]

    with refused("k_cache is a strided view", pool):
        paddle.jit.to_static(Layer(), full_graph=full_graph)({"gain": 2}, paddle.zeros(CACHE))


def test_a_loaded_model(tmp_path):
    specs = [paddle.static.InputSpec(CACHE, name=name) for name in "kv"]
    paddle.jit.save(paddle.jit.to_static(write, specs, full_graph=True), str(tmp_path / "model"))
    model, pool = paddle.jit.load(str(tmp_path / "model")), pages()
    with refused("k_cache is a strided view", pool):
        model(pool[:, 0], paddle.zeros(CACHE))


@both_tracers
def test_a_contiguous_part_of_a_pool_is_written(full_graph):
    pool = paddle.zeros([2, *CACHE])
    paddle.jit.to_static(write, full_graph=full_graph)(pool[0], pool[1])
    assert pool.sum(axis=[1, 2, 3, 4]).tolist() == [64, 64]


def test_only_a_query_that_is_rotated_must_be_contiguous():
    def rotate(q, k_cache, v_cache):
        k, table, lens = batch(k_cache)
        cos_sin = paddle.ones([2, 64])
        fd_ops.write_cache(k, k, k_cache, v_cache, table[0], q=q, positions=lens, cos_sin=cos_sin)
        return lens + 1

    def attend(q, k_cache, v_cache):
        return fd_ops.attention(q, k_cache, v_cache, *batch(k_cache)[1:])

    fused = paddle.ones([1, 2, 128])
    arguments = fused[..., :64], paddle.ones(CACHE), paddle.ones(CACHE)
    with refused("q is a strided view", fused):
        paddle.jit.to_static(rotate, full_graph=True)(*arguments)
    assert (paddle.jit.to_static(attend, full_graph=True)(*arguments) == 1).all()


def write_to_slices(pool):
    return write(pool[:, 0], pool[:, 1])


def write_to_unbound(pool):
    k_cache, v_cache = paddle.unbind(pool, 1)
    return write(k_cache, v_cache)


@both_tracers
@pytest.mark.parametrize("function", [write_to_slices, write_to_unbound])
def test_a_view_taken_inside_the_graph_is_not_written(function, full_graph):
    pool = pages()
    with refused("k_cache is a view .* so the write would be lost", pool):
        paddle.jit.to_static(function, full_graph=full_graph)(pool)


def test_a_view_taken_inside_the_graph_is_read_with_a_warning():
    def read_slices(pool):
        return read(pool[:, 0], pool[:, 1])

    pool = pages()
    with pytest.warns(UserWarning, match="_cache is a view .* copies on every run"):
        out = paddle.jit.to_static(read_slices, full_graph=True)(pool)
    assert out[0, 0].tolist() == pool[0, 1, 0, 0].tolist()


@both_tracers
def test_other_graphs_still_take_views(full_graph):
    class Layer(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.used, self.unused = paddle.nn.Linear(64, 2), paddle.nn.Linear(1, 1)

        def forward(self, ignored, x):
            return self.used(x)

    fd_ops.register_paddle_ops()
    layer, view = Layer(), pages()[:, 1]
    want = layer(view, view)
    got = paddle.jit.to_static(layer, full_graph=full_graph)(view, view)
    got.sum().backward()
    assert paddle.allclose(got, want, atol=1e-5) and layer.used.bias.grad.tolist() == [32, 32]


def test_another_loaded_model_still_takes_views_and_trains(tmp_path):
    fd_ops.register_paddle_ops()
    layer, view = paddle.nn.Sequential(paddle.nn.Linear(64, 2), paddle.nn.ReLU()), pages()[:, 1]
    paddle.jit.save(layer, str(tmp_path / "model"), [paddle.static.InputSpec(CACHE)])
    model = paddle.jit.load(str(tmp_path / "model"))
    for x in (view, view.numpy()):
        assert paddle.allclose(model(x), layer(view), atol=1e-5)
    model.train()
    model(view).sum().backward()
    layer(view).sum().backward()
    got, want = (sorted(each.parameters(), key=paddle.numel) for each in (model, layer))
    assert all(paddle.allclose(a.grad, b.grad, atol=1e-4) for a, b in zip(got, want, strict=True))
