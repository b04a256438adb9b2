"""Draw who does what in one attention step: python samples/draw_plan.py [plan.png]

One long sequence decodes among twenty short ones. Needs matplotlib, which is in the `dev` extra.
"""

import argparse

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

import pagedcl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", nargs="?", default="plan.png")
path = parser.parse_args().path

past_lens = np.array([6000, *range(100, 900, 40)])
block_begins = np.cumsum([0, *(past_lens // 16 + 1)])
attention = pagedcl.PagedAttention(num_heads=8, num_kv_heads=2, k_head_size=128, v_head_size=128, workers=16)
plan = attention.plan(past_lens, range(len(past_lens) + 1), range(block_begins[-1]), block_begins)

figure = Figure(figsize=(9, 4), layout="constrained")
axes = figure.subplots()
items = plan.items()
for worker in np.unique(items["worker"]):
    own = items[items["worker"] == worker]
    axes.barh(
        worker,
        own["steps"],
        left=own["steps"].cumsum() - own["steps"],
        color=colormaps["tab20"](own["sequence"] % 20),
        hatch=["//" if part >= 0 else "" for part in own["part"]],
        edgecolor="white",
    )
axes.set(
    title="A colour is a sequence; hatched work is split, and merged later", xlabel="steps", ylabel="worker"
)

figure.savefig(path, dpi=100)
print(f"{len(items)} items, {(items['part'] >= 0).sum()} of them split; drawn in {path}")
