"""The GPU benchmarks' rows as a table, and as a chart.

    pytest tests/benchmarks/gpu --benchmark-quiet --benchmark-json gpu.json
    python tests/benchmarks/gpu/report.py gpu.json --chart docs/performance.svg

prints the tables in Markdown and draws the chart. Both show a workload beside its fastest peer.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

RANDOM_SECTION, RANDOM_FP8_SECTION = "random shapes beside FA3", "random FP8 beside their bf16"
RANDOM_SECTIONS = RANDOM_SECTION, RANDOM_FP8_SECTION  # of which a table shows the worst few
WORST_SHOWN = 5
PADDED_SECTION = "padded heads"  # its workloads are named "<kind>_dim<head size>"
MEAN_TARGETS = {
    "decode beside FlashInfer": 1.04,
    "FP8 beside FlashInfer": 1.15,
    "decode beside FA3": 1.0,
    "prefill beside FA3": 1.05,
    "beside FlashMLA": 1.0,
    **dict.fromkeys(RANDOM_SECTIONS, 1.0),
}
KINDS = {  # of workload, with their colours
    "decode, bf16": "#4477aa",
    "decode, FP8": "#66ccee",
    "MLA": "#228833",
    "prefill, bf16": "#aa3377",
    "prefill, FP8": "#ee6677",
}
HEADER = ("workload", "ours µs", "peer", "peer µs", "ratio", "target", "error", "peer's", "rate")
COMPUTE_BOUND = 200  # FLOP per byte, from which TFLOP/s says more than GB/s


def sections(rows):
    grouped = {}
    for row in rows:
        grouped.setdefault(row["section"], []).append(row)
    return grouped


def ratio(row):
    return row["peer_us"] / row["us"] if "peer_us" in row else None


def beside_fastest_peer(rows):
    """Of each workload that has a kind, the row with the lowest ratio, in that kind's section."""
    raced = [row for row in rows if "kind" in row and ratio(row)]
    lowest = {row["workload"]: row for row in sorted(raced, key=ratio, reverse=True)}
    ordered = [lowest[name] for name in dict.fromkeys(row["workload"] for row in raced)]
    return [row | {"section": kind} for kind in KINDS for row in ordered if row["kind"] == kind]


def _number(value, spec):
    return "" if value is None else format(value, spec)


def _goal(text, met):
    return text if met else f"{text} missed"


def _cells(row):
    target = rate = ""
    if row.get("target"):
        target = _goal(f"{row['target']:.2f}", ratio(row) >= row["target"])
    elif row.get("limit_us"):
        target = _goal(f"{row['limit_us']} µs", row["us"] < row["limit_us"])
    if "gbps" in row:
        compute_bound = row.get("tflops", 0) * 1e3 > COMPUTE_BOUND * row["gbps"]
        rate = f"{row['tflops']:.0f} TFLOP/s" if compute_bound else f"{row['gbps']:.0f} GB/s"
    times = f"{row['us']:.1f}", row.get("peer", ""), _number(row.get("peer_us"), ".1f")
    errors = (_number(row.get(key), ".4f") for key in ("error", "peer_error"))
    return row["workload"], *times, _number(ratio(row), ".2f"), target, *errors, rate


def _section_cells(name, rows):
    shown = sorted(rows, key=ratio)[:WORST_SHOWN] if name in RANDOM_SECTIONS else rows
    lines = [_cells(row) for row in shown]
    ratios = [ratio(row) for row in rows if ratio(row)]
    if name in MEAN_TARGETS | KINDS and len(ratios) > 1:
        mean, target = statistics.geometric_mean(ratios), MEAN_TARGETS.get(name, 1.0)
        goal = _goal(f"{target:.2f}", mean >= target)
        lines.append(
            (f"geometric mean of {len(ratios)}", "", "", "", f"{mean:.2f}", goal, "", "", "")
        )
    return lines


def _used_columns(lines, left_out=()):
    """The header and the lines, without the columns that are empty throughout."""
    columns = zip(HEADER, *lines, strict=True)
    used = [column for column in columns if any(column[1:]) and column[0] not in left_out]
    return list(zip(*used, strict=True))


def terminal_table(rows):
    text = []
    for name, members in sections(rows).items():
        header, *lines = _used_columns(_section_cells(name, members))
        lines = [(f"[{name}]", *header[1:]), *lines]
        first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
        text += [
            " ".join([line[0].ljust(first), *map(str.rjust, line[1:], widths)]).rstrip()
            for line in lines
        ]
    return "\n".join(text)


def _docs_cells(name, rows):
    header, *lines = _used_columns(_section_cells(name, rows), left_out=["target", "peer's"])
    return [(name, *header[1:]), *lines]


def _padded_cells(rows):
    """A line for each kind of step, and a column for each head size."""
    times = {}
    for row in rows:
        kind, size = row["workload"].split("_dim")
        times.setdefault(kind, {})[size] = f"{1 / ratio(row):.2f}"
    sizes = sorted(set().union(*times.values()), key=int)
    lines = [(kind, *(each.get(size, "") for size in sizes)) for kind, each in times.items()]
    return [("time over that of the next size", *sizes), *lines]


def markdown_tables(rows):
    tables, others = [], [row for row in rows if "kind" not in row or not ratio(row)]
    for name, members in sections(beside_fastest_peer(rows) + others).items():
        padded = name == PADDED_SECTION
        header, *lines = _padded_cells(members) if padded else _docs_cells(name, members)
        lines = [header, ("---", *["--:"] * (len(header) - 1)), *lines]
        tables.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
    return "\n\n".join(tables)


def draw_chart(rows, path):
    """A bar from 1 to the ratio for each workload that ran beside a peer."""
    rows = beside_fastest_peer(rows)
    if not rows:
        raise ValueError("no workload ran beside a peer, so there is nothing to chart")
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 1 + 0.2 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for name, members in sections(rows).items():
        ratios = [ratio(row) for row in members]
        names = [row["workload"] for row in members]
        bars = axes.barh(names, [r - 1 for r in ratios], left=1, color=KINDS[name], label=name)
        axes.bar_label(bars, [f"{r:.2f}" for r in ratios], padding=3, fontsize=9)
    low, high = min(1, *map(ratio, rows)) / 1.15, max(1, *map(ratio, rows)) * 1.15
    ticks = [
        tick for tick in (0.125, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8) if low <= tick <= high
    ]
    axes.set(xscale="log", xlim=(low, high), ylim=(len(rows) - 0.4, -0.6), title=rows[0]["card"])
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xlabel("The fastest peer's time over ours (above 1, ours is faster)")
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fd-ops"}):
        figure.savefig(path, metadata={"Date": None})


def read_rows(path):
    try:
        extras = [entry["extra_info"] for entry in json.loads(path.read_bytes())["benchmarks"]]
        rows = [row for row in extras if "section" in row]
        markdown_tables(rows)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a report from --benchmark-json: {error!r}") from error
    if not rows:
        raise ValueError(f"{path} holds no GPU benchmark")
    return rows


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("report", type=Path, help="the file written by --benchmark-json")
    parser.add_argument("--chart", type=Path, help="where to write the SVG")
    arguments = parser.parse_args()
    try:
        rows = read_rows(arguments.report)
        print(markdown_tables(rows))
        if arguments.chart:
            draw_chart(rows, arguments.chart)
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
