"""Tables and a plot from the benchmarks' JSON: python -m benchmarks.report FILE."""

import json
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from covidnets.text import markdown


def engines(results):
    lines = defaultdict(dict)
    for each in results:
        if "side" in each:
            lines[each["row"], each["cores"], each["mode"]][each["side"]] = each
    sides = list(dict.fromkeys(side for line in lines.values() for side in line))
    yield ["ms per slice", "cores", "mode", *sides, "speed-up", "of int16 peak"]
    for key, line in sorted(lines.items()):
        ours = line.get("fused-cpu")
        times = [f"{line[side]['ms_per_slice']:.1f}" if side in line else "" for side in sides]
        gains = (
            [f"{ours['speedup']:.2f}x", f"{ours['share_of_int16_peak']:.0%}"] if ours else ["", ""]
        )
        yield [*map(str, key), *times, *gains]


def through_triton(results):
    yield ["ms per slice", "protocol", "covidnets", "conventional", "speed-up"]
    for each in results:
        if "peer_ms" in each:
            ours, peer = each["ours_ms"], each["peer_ms"]
            yield [
                each["load"],
                each["protocol"],
                f"{ours:.1f}",
                f"{peer:.1f}",
                f"{peer / ours:.2f}x",
            ]


def latency(results):
    yield ["model", "concurrency", "p50, ms", "p95, ms", "p99, ms", "slices/s"]
    for each in results:
        for stage, found in each.get("stages", {}).items():
            yield [stage, str(each["concurrency"]), *(f"{value:.1f}" for value in found.values())]


def figures(results):
    yield ["figure", "measured"]
    for each in results:
        for name, value in each.get("figures", {}).items():
            yield [name, f"{value:.3g}" if value < 100 else f"{value:.0f}"]


def draw(results, path):
    figure = Figure((7, 5.5), layout="constrained")
    axes = figure.subplots()
    served = [each for each in results if "stages" in each]
    for quantile, style in (("p50", "o-"), ("p99", ".:")) if served else ():
        points = [
            (each["stages"]["covidnets"]["slices_per_s"], each["stages"]["covidnets"][quantile])
            for each in served
        ]
        axes.plot(
            *zip(*points, strict=True),
            style,
            color="black",
            label=f"through Triton, {quantile}, concurrency 1 to 8",
        )
    most = max((each.get("cores", 0) for each in results), default=0)
    by_side = defaultdict(list)
    for each in results:
        if (each.get("row"), each.get("cores")) == ("ensemble", most):
            by_side[each["side"]].append((each["slices_per_s"], each["ms_per_call"]))
    for side, points in by_side.items():
        axes.plot(*zip(*points, strict=True), "s--", label=f"{side}, engine only")
    axes.set(
        xlabel="slices per second", ylabel="latency, ms", yscale="log", xlim=0, title="The ensemble"
    )
    if axes.lines:
        figure.legend(fontsize="small", loc="outside lower center", ncols=2)
    figure.savefig(path)


if __name__ == "__main__":
    source = Path(sys.argv[1])
    results = [each["extra_info"] for each in json.loads(source.read_text())["benchmarks"]]
    tables = [list(table(results)) for table in (engines, through_triton, latency, figures)]
    print(*(markdown(rows) for rows in tables if len(rows) > 1), sep="\n")
    draw(results, source.with_suffix(".png"))
    print(f"Latency against throughput: {source.with_suffix('.png')}")
