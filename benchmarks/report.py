"""Tables and a plot from the benchmarks' JSON: python -m benchmarks.report FILE."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from covidnets.text import markdown


def engines(results):
    if not (rows := [each for each in results if "side" in each]):
        return
    cores, slices = rows[0]["cores"], rows[0]["slices"]
    times = ["1 core, ms", f"{cores} cores, batch 1", f"{cores} cores, throughput"]
    yield ["model", "runtime", *times, "largest error", f"labels changed of {slices}", "accuracy"]
    for each in rows:
        yield [
            each["row"],
            each["side"],
            *(f"{each[key]:.1f}" for key in ("one_core_ms", "latency_ms", "throughput_ms")),
            f"{each['largest_error']:.4f}",
            str(each["labels_changed"]),
            "phantoms" if each["accuracy"] is None else f"{each['accuracy']:.1%}",
        ]


def speed_ups(results):
    ms = {(each["row"], each["side"]): each["one_core_ms"] for each in results if "side" in each}
    ours = [key for key in ms if key[1].startswith("fused")]
    yield ["speed-up on 1 core, over", *(", ".join(key) for key in ours)]
    for peer in (key for key in ms if key not in ours):
        yield [", ".join(peer), *(f"{ms[peer] / ms[key]:.2f}x" for key in ours)]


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
    for each in (each for each in results if each.get("row") == "ensemble"):
        in_flight = each["throughput_setting"]["streams"] * each["throughput_setting"]["batch"]
        latency, throughput = each["latency_ms"], each["throughput_ms"]
        points = [1e3 / latency, 1e3 / throughput], [latency, throughput * in_flight]
        axes.plot(*points, "s--", label=f"{each['side']}, engine only")
    axes.set(
        xlabel="slices per second", ylabel="latency, ms", yscale="log", xlim=0, title="The ensemble"
    )
    if axes.lines:
        figure.legend(fontsize="small", loc="outside lower center", ncols=2)
    figure.savefig(path)


if __name__ == "__main__":
    source = Path(sys.argv[1])
    results = [each["extra_info"] for each in json.loads(source.read_text())["benchmarks"]]
    tables = [
        list(table(results)) for table in (engines, speed_ups, through_triton, latency, figures)
    ]
    print(*(markdown(rows) for rows in tables if len(rows) > 1), sep="\n")
    for each in (each for each in results if "share_of_peak" in each):
        print(f"{each['row']}: {each['share_of_peak']:.0%} of the int16 peak of {each['machine']}")
    draw(results, source.with_suffix(".png"))
    print(f"Latency against throughput: {source.with_suffix('.png')}")
