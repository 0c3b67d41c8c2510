"""Draw docs/images/lean.png from the results of `python benchmarks/cost.py lean`."""

import json
from pathlib import Path

from matplotlib.figure import Figure

TITLES = {"vit_base_patch16_224": "ViT-B, batch 8", "swin_tiny_patch4_window7_224": "Swin-T, batch 16"}
# Method: (label, color, marker)
STYLES = {
    "lora": ("LoRA on qkv", "#555555", "s"),
    "lora+checkpoint": ("LoRA, checkpointed", "#555555", "D"),
    "hyper+lean": ("lean", "#0072B2", "o"),
    "hyper+int8": ("lean, int8", "#009E73", "o"),
    "hyper+int8+checkpoint": ("lean, int8, checkpointed", "#009E73", "D"),
}

rows = json.loads(Path("runs/cost/lean.json").read_text())["rows"]
figure = Figure(figsize=(9.5, 3.4), layout="constrained")
for axes, (model_name, title) in zip(figure.subplots(1, 2, sharey=True), TITLES.items(), strict=True):
    points = {row["method"]: (row["saved"], row["time"]) for row in rows if row["model"] == model_name}
    for method, (label, color, marker) in STYLES.items():
        if method in points:
            axes.scatter(*points[method], color=color, marker=marker, s=50, label=label)
    axes.set(title=title, xlabel="activation memory, LoRA = 1", xlim=(0, 1.3), ylim=(0, 1.6))
    axes.grid(alpha=0.2)
    axes.spines[["top", "right"]].set_visible(False)
figure.axes[0].set_ylabel("step time, LoRA = 1")
figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
figure.savefig("docs/images/lean.png", dpi=110)
