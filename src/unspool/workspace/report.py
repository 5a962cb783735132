"""Held-out loss against mean cost, as a table and as a plot."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from unspool.files import check_plot


@dataclass(frozen=True)
class Point:
    """One way of routing."""

    kind: Literal["fixed", "controller", "random", "adapter"]
    setting: float | None
    """The fixed budget, or `lambda_cost`; a random point has the setting of the controller whose cost it matches."""
    cost: float | None
    """The mean cost of a token."""
    loss: float
    """The mean loss of a token, in nats."""
    lead: tuple[float, float] | None = None
    """For the controller, a 95% bootstrap interval of how far its loss is below random routing's."""


@dataclass(frozen=True)
class Report:
    model: str
    tokens: int
    points: tuple[Point, ...]

    def of_kind(self, kind: str) -> list[Point]:
        return [point for point in self.points if point.kind == kind]

    def __str__(self) -> str:
        fixed = self.of_kind("fixed")
        base, full = fixed[0].loss, fixed[-1].loss
        random = {point.setting: point.loss for point in self.of_kind("random")}
        rows = [["Routing", "Cost", "Loss", "Gain kept", "Random", "Lead over random (95%)"]]
        for point in fixed + self.of_kind("controller") + self.of_kind("adapter"):
            cost = "" if point.cost is None else f"{point.cost:.2f}"
            gain_kept = f"{(base - point.loss) / (base - full):.0%}" if full < base else ""
            random_loss = f"{random[point.setting]:.4f}" if point.lead else ""
            lead = "{:.4f} to {:.4f}".format(*point.lead) if point.lead else ""
            rows.append([_label(point), cost, f"{point.loss:.4f}", gain_kept, random_loss, lead])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw to an image file, whose suffix gives the format."""
        check_plot(Path(path), needs_folder=True)
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4.2), layout="constrained")
        axes = figure.subplots()
        for kind, label, style, colour in (
            ("fixed", "Fixed budget", "s-", "#555555"),
            ("random", "Random routing at the same cost", "^--", "#d55e00"),
            ("controller", "Controller, over lambda_cost", "o-", "#0072b2"),
        ):
            curve = sorted((point.cost, point.loss) for point in self.of_kind(kind))
            axes.plot(*zip(*curve, strict=True), style, color=colour, label=label, markersize=5)
        for point in self.of_kind("adapter"):
            axes.axhline(point.loss, linestyle=":", color="#009e73", label="Plain adapter of the same size")
        axes.set(xlabel="Mean cost of a token", ylabel="Held-out loss (nats a token)")
        axes.set_title(f"{self.model}, {self.tokens:,} tokens", fontsize=10, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False)
        figure.savefig(path, dpi=130)


def _label(point: Point) -> str:
    if point.kind == "adapter":
        return "Plain adapter"
    if point.kind == "controller":
        return f"Controller, lambda_cost {point.setting:g}"
    return f"Fixed budget {point.setting}" if point.setting else "Budget 0"
