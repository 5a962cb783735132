"""Speed against quality, for each of our precisions and the peers' types of 4 to 8 bits.

They do not all fit in memory at once, so each takes turns with unspool at int8, and its speed is its ratio to that
times the median of all int8's turns.
"""

import argparse
import json
import statistics
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers import note, tasks, workers
from benchmarks.peers.race import contenders, is_ours, race
from benchmarks.peers.runner import Job, Runner
from benchmarks.timing import hardware, table, usable_cores, write_json
from unspool.checkpoint import open_checkpoint

ANCHOR = "unspool-int8"
COLOURS = {"unspool": "#1f6fb2", "llama.cpp": "#8a8f96", "ik_llama.cpp": "#c9772b"}


@dataclass
class Point:
    name: str
    megabytes: float
    kl: float
    speed: float


def weight_bytes(runner: Runner) -> int:
    return runner.engine.backend.weight_bytes


def draw(path: Path, title: str, points: list[Point]) -> None:
    from matplotlib.figure import Figure

    chart = Figure(figsize=(8, 4.4), layout="constrained")
    axes = chart.add_subplot(xscale="log", xlabel="KL from float32, nats (less is better)", ylabel="Tokens a second")
    for engine, colour in COLOURS.items():
        own = sorted((point for point in points if point.name.startswith(engine)), key=lambda point: point.kl)
        style = "o-" if is_ours(engine) else "o"
        axes.plot([point.kl for point in own], [point.speed for point in own], style, color=colour, label=engine)
        for point in own:
            offset = (0, -12) if engine == "llama.cpp" else (0, 6)
            place = {"xytext": offset, "textcoords": "offset points", "ha": "center"}
            axes.annotate(point.name.partition("-")[2], (point.kl, point.speed), color=colour, fontsize=8, **place)
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.set_ylim(0, 1.12 * max(point.speed for point in points))
    axes.tick_params(which="minor", labelbottom=False)
    axes.set_xlim(left=0.8 * min(point.kl for point in points))
    axes.legend(frameon=False, loc="upper left")
    axes.spines[["top", "right"]].set_visible(False)
    chart.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("quality", type=Path, help="what benchmarks.quality wrote with --json: the model and engines")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--chart", type=Path, help="draw the figures into this .png or .svg file")
    arguments = parser.parse_args()

    report = json.loads(arguments.quality.read_bytes())
    model, points, anchors = report["model"], [], []
    checkpoint = open_checkpoint(model)
    job = Job(tasks.random_prompts(1, 16, checkpoint.config["vocab_size"]), 17)
    with workers(checkpoint, [ANCHOR], arguments.threads) as anchor:
        for name, quality in report["quality"].items():
            with workers(checkpoint, [name], arguments.threads) as engine:
                if not engine:
                    continue
                entries = race(contenders(anchor | engine, tasks.decode_rate, job), arguments.repeats, always=[name])
                size = engine[name].call(weight_bytes) if is_ours(name) else engine[name].path.stat().st_size
            anchors += entries[ANCHOR].measured.samples
            ratio = entries[name].measured.median / entries[ANCHOR].measured.median
            points.append(Point(name, size / 1e6, quality["kl"], ratio))
            note(str(points[-1]))
    for point in points:
        point.speed *= statistics.median(anchors)
    print(f"{model}, {arguments.threads} threads on {hardware()}\n")
    print(table(["Engine", "MB", "KL, nats", "One stream, tokens/s"], [vars(point).values() for point in points]))
    if arguments.json:
        write_json(arguments.json, {"model": model, "points": points})
    if arguments.chart:
        draw(arguments.chart, f"{Path(model).name}, one stream on {arguments.threads} cores", points)


if __name__ == "__main__":
    main()
