"""The GPU benchmarks' results as Markdown tables."""

from benchmarks.gpu.sides import FUSED

_TITLES = {
    "race": "The ensemble under CUDA graphs, from canvases on the GPU",
    "host": "The ensemble from and to host memory",
}
_PLAIN = {
    "server": (
        "Through Triton, over gRPC",
        "| model | slices a request | callers | slices/s | p50 ms | p99 ms |",
        "| {model} | {batch} | {callers} | {rate:,.0f} | {p50:.1f} | {p99:.1f} |",
    ),
    "training": (
        "Training",
        "| network | recipe | batch | slices/s |",
        "| {network} | {recipe} | {batch} | {rate:,.0f} |",
    ),
}


def render(results):
    """`results` are the benchmarks' `extra_info`."""
    lines = [f"GPU: {results[0]['gpu']}"]
    for table, title in _TITLES.items():
        if rows := [result for result in results if result["table"] == table]:
            lines += ["", title, *_sides(rows)]
    for result in results:
        if result["table"] == "kernels":
            lines += ["", *_kernels(result)]
    for table, (title, header, line) in _PLAIN.items():
        if rows := [line.format(**result) for result in results if result["table"] == table]:
            lines += ["", title, header, "|---" * (header.count("|") - 1) + "|", *rows]
    return lines


def _sides(rows):
    best, latency = {}, {row["side"]: row["seconds"] for row in rows if row["batch"] == 1}
    for row in rows:
        rate = row["batch"] / row["seconds"], row["batch"]
        best[row["side"]] = max(rate, best.get(row["side"], rate))
    lines = ["| side | slices/s | at batch | ms at batch 1 |", "|---|---|---|---|"]
    for side, (rate, batch) in best.items():
        single = f"{1e3 * latency[side]:.3f}" if side in latency else "not run"
        lines.append(f"| {side} | {rate:,.0f} | {batch} | {single} |")
    speeds = {
        "throughput": {side: rate for side, (rate, _) in best.items()},
        "batch-1 speed": {side: 1 / seconds for side, seconds in latency.items()},
    }
    for measure, speed in speeds.items():
        if FUSED in speed and len(speed) > 1:
            peer = max(speed.keys() - {FUSED}, key=speed.get)
            ratio = speed[FUSED] / speed[peer]
            lines.append(f"{FUSED} has {ratio:.2f}x the {measure} of the fastest peer run, {peer}")
    return lines


def _kernels(result):
    def lost(launch):
        return launch["seconds"] * (1 - max(launch["compute"], launch["bandwidth"]))

    arithmetic, traffic = 2e-12 * result["peak_arithmetic"], 1e-12 * result["peak_bytes"]
    row = "| {name} | {0:.1f} | {compute:.0%} | {bandwidth:.0%} |"
    launches = sorted(result["launches"], key=lost, reverse=True)
    return [
        f"Kernels at batch {result['batch']}, most time to gain first",
        f"| launch | microseconds | of {arithmetic:.0f} TFLOP/s | of {traffic:.2f} TB/s |",
        "|---|---|---|---|",
        *(row.format(1e6 * launch["seconds"], **launch) for launch in launches),
    ]
