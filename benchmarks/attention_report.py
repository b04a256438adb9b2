"""The attention benchmark's figures as Markdown tables and as a chart."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_RIDGE = 250  # operations a byte, above which a rate says more in TFLOP/s than in GB/s


class Ceilings(NamedTuple):
    """What the device can do at best; 0 if unknown."""

    gigabytes: float
    teraflops: float


@dataclass
class Row:
    name: str
    kv_bytes: int
    flops: int
    ours: dict[str, float]  # seconds: "paged", "dense", and the variants
    peers: dict[str, float]

    @property
    def best_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    def ratio(self, name: str = "paged") -> float:
        """Above 1, ours is faster."""
        return self.peers[self.best_peer] / self.ours[name]

    def cost(self, variant: str) -> str:
        if variant not in self.ours:
            return ""
        cost = f"{self.ours[variant] / self.ours['paged'] - 1:+z.0%}"
        return f"{cost} ({self.ratio(variant):.2f})" if self.peers else cost

    def rate(self) -> str:
        if self.flops > _RIDGE * self.kv_bytes:
            return f"{self.flops / self.ours['paged'] / 1e12:,.3g} TFLOP/s"
        return f"{self.kv_bytes / self.ours['paged'] / 1e9:,.0f} GB/s"

    def share_of_floor(self, ceilings: Ceilings) -> str:
        if not all(ceilings):
            return ""
        floor = max(self.kv_bytes / ceilings.gigabytes / 1e9, self.flops / ceilings.teraflops / 1e12)
        return f"{floor / self.ours['paged']:.0%}"


def format_table(rows: list[Row], ceilings: Ceilings) -> str:
    """Times are in microseconds. A library with several paths is shown by its fastest."""
    libraries = sorted({name.split(":")[0] for row in rows for name in row.peers})
    lines = [
        ["Case", "Paged, us", "Dense", *libraries, "Ratio to the best peer", "Rate", "Share of the floor"]
    ]
    for row in rows:
        times = [row.ours["paged"], row.ours.get("dense")]
        for library in libraries:
            times.append(
                min((time for name, time in row.peers.items() if name.startswith(library)), default=None)
            )
        ratio = f"{row.ratio():.2f}" if row.peers else ""
        lines.append([row.name, *map(_microseconds, times), ratio, row.rate(), row.share_of_floor(ceilings)])

    return "\n".join(_markdown(table) for table in (lines, _variant_lines(rows)) if len(table) > 1)


def _variant_lines(rows: list[Row]) -> list[list[str]]:
    """Each variant's cost, and its ratio to the best peer, which runs the plain case in f16."""
    names = sorted({name for row in rows for name in row.ours} - {"paged", "dense"})
    lines = [[row.name, *map(row.cost, names)] for row in rows if row.ours.keys() & names]
    return [["Time against plain (ratio to the best plain peer)", *names], *lines]


def draw_chart(rows: list[Row], device: str, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.peers]
    figure = Figure(figsize=(9, 1.2 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7f62" if row.ratio() >= 1 else "#c98a2b" for row in rows]
    bars = axes.barh([row.name for row in rows], [row.ratio() for row in rows], color=colours)
    labels = [f"{row.ratio():.2f} x {row.best_peer.split(':')[0]}" for row in rows]
    axes.bar_label(bars, labels, label_type="center", color="white")
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(title=f"pagedcl's paged attention on {device}", xlabel="speed relative to the fastest peer")
    figure.savefig(path, dpi=110)


def _microseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e6:,.1f}"


def _markdown(lines: list[list[str]]) -> str:
    lines = [lines[0], ["---"] * len(lines[0]), *lines[1:]]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
