from tests.benchmarks.gpu.report import PADDED_SECTION, markdown_tables


def test_a_workload_is_shown_beside_its_fastest_peer():
    ours = dict(workload="b8x2k", kind="MLA", us=10.0)
    rows = [
        ours | dict(section="one", peer="slow", peer_us=30.0, target=2),
        ours | dict(section="other", peer="fast", peer_us=9.0),
    ]
    assert markdown_tables(rows).splitlines() == [
        "| MLA | ours µs | peer | peer µs | ratio |",
        "| --- | --: | --: | --: | --: |",
        "| b8x2k | 10.0 | fast | 9.0 | 0.90 |",
    ]


def test_padded_heads_have_a_column_for_each_size():
    times = {"decode_dim120": 11.0, "decode_dim40": 7.5, "decode_fp8_dim120": 13.0}
    rows = [dict(section=PADDED_SECTION, workload=w, us=us, peer_us=10) for w, us in times.items()]
    assert markdown_tables(rows).splitlines() == [
        "| time over that of the next size | 40 | 120 |",
        "| --- | --: | --: |",
        "| decode | 0.75 | 1.10 |",
        "| decode_fp8 |  | 1.30 |",
    ]
