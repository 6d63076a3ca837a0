"""int8 has the very shapes and sizes of FP8, and the two must be kept apart."""

import json

import numpy as np
import pytest

from fd_ops.cache import CacheLayout, LayerGroup
from fd_ops.transfer import AttachedCache, SharedCache
from fd_ops.transfer.sharing import fastdeploy, names

from .ends import new_cache

PAGE = dict(layers=[0], num_blocks=2, num_kv_heads=1, head_dim=64, scale_dtype="float32")
FP8, INT8 = (
    CacheLayout.from_groups([LayerGroup(name="model", cache_format=name, **PAGE)])
    for name in ("block_wise_fp8", "int8")
)


@pytest.mark.parametrize(("shared", "other"), [(FP8, INT8), (INT8, FP8)])
def test_a_shared_cache_is_attached_only_in_its_own_format(shared, other):
    owner = SharedCache(shared, framework="numpy")
    owner.publish()
    owner[0].k_cache[1] = 7
    assert AttachedCache(shared, framework="numpy")[0].k_cache[1].min() == 7
    with pytest.raises(ValueError, match=r"was shared as .*int8"):
        AttachedCache(other, framework="numpy")
    owner.clear()


@pytest.mark.parametrize(("layout", "version"), [(FP8, 1), (INT8, 2)])
def test_only_fp8_is_offered_to_releases_that_know_no_other_format(layout, version):
    """They refuse a record of any version but 1."""
    owner = SharedCache(layout, framework="numpy")
    records = [json.loads(names.record_path(name).read_text()) for name in owner.publish()]
    owner.clear()
    assert [record["version"] for record in records] == [version] * 4


def test_fastdeploys_functions_do_not_take_int8_for_fp8():
    owner, like = SharedCache(INT8, framework="numpy"), np.zeros(1, np.uint8)
    name = owner.publish()[0]
    with pytest.raises(ValueError, match="was shared as int8"):
        fastdeploy.share_external_data(like, name, owner[0].k_cache.shape)
    with pytest.raises(ValueError, match="was shared as int8"):
        fastdeploy.get_data_ptr_ipc(like, name)
    owner.clear()


def test_a_link_refuses_another_format(connect):
    for future in connect(new_cache(FP8, "cpu"), new_cache(INT8, "cpu")):
        with pytest.raises(ValueError, match=r"do not agree.*int8"):
            future.result()
