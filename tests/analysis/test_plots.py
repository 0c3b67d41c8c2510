import io
import subprocess
import sys

import pytest
import torch
from PIL import Image

from hyperpeft import analysis

HIERA = {"name": "hiera_tiny_224", "img_size": (32, 32), "embed_dim": 8, "stages": (1, 1, 1, 1)}
NEST = {"name": "nest_tiny", "img_size": 32}


def get_overlays(figure):
    """The topmost image of each panel that has an overlay."""
    return [axes.images[-1] for axes in figure.axes if len(axes.images) == 2]


def test_plots_contain_the_computed_statistics(create_model, inputs):
    model = create_model(options={"blocks": [0, 2], "sites": "mlp", "hyperedges": 12})
    with analysis.record_routing(model) as routing:
        model(inputs)
    blocks, values = analysis.plot_entropy(routing).axes[0].lines[0].get_data()
    assert list(blocks) == [0, 2]
    expected_means = [entropy.mean().item() for entropy in analysis.routing_entropy(routing).values()]
    assert list(values) == pytest.approx(expected_means)
    bars = analysis.plot_usage(routing).axes[0].containers
    expected_usage = analysis.hyperedge_usage(routing)[2, "mlp"].tolist()
    assert [bar[1].get_height() for bar in bars] == pytest.approx(expected_usage, abs=1e-6)
    assert len({bar[0].get_facecolor() for bar in bars}) == 12
    heat_map = analysis.plot_routing(routing, 1, blocks=[2]).axes[0].images[0]
    assert heat_map.get_array().tolist() == routing[2, "mlp"][1].tolist()
    with pytest.raises(ValueError, match=r"one or more of \[0, 2\]"):
        analysis.plot_routing(routing, blocks=[1])


def test_overlay_extent_matches_patch_pixels(create_model):
    model = create_model("swin_tiny_patch4_window7_224", img_size=(44, 28))
    pictures = torch.rand(2, 3, 44, 28)
    overlay = get_overlays(analysis.plot_patch_grid(model, pictures, pictures, blocks=[3], site="mlp"))[1]
    expected_indices = analysis.patch_routing(model, pictures)[3, "mlp"][1].argmax(-1)
    assert overlay.get_array().tolist() == expected_indices.tolist()
    # 3 x 2 patches of 16 pixels extend past the 44 x 28 image.
    assert list(overlay.get_extent()) == [-0.5, 31.5, 47.5, -0.5]
    assert overlay.axes.get_xlim() == (-0.5, 27.5)


def test_daam_plot_has_row_per_model_and_does_not_parse_labels_as_math(create_model, inputs, pictures):
    models = {r"$\bad{$": create_model(), "shallow": create_model(adapter=None, depth=2, patch_size=16)}
    figure = analysis.plot_daam(models, inputs, pictures, 3, blocks=[1], titles=[r"$\worse{$", "b"])
    figure.savefig(io.BytesIO())
    last_overlay = get_overlays(figure)[-1]
    maps = analysis.daam(models["shallow"], inputs, 3)[1]
    torch.testing.assert_close(torch.tensor(last_overlay.get_array().data), maps[1] / maps.max())
    assert last_overlay.axes.get_ylabel() == "shallow\nclass 3"


def test_save_figures_writes_applicable_figures_and_preserves_existing_files(
    create_model, inputs, pictures, tmp_path
):
    models = {"../a": create_model(depth=1), "base": create_model(adapter=None, depth=1)}
    paths = analysis.save_figures(models, inputs[:1], pictures[:1], tmp_path / "new", ["cat"])
    assert [p.stem for p in paths] == [
        "entropy-.._a",
        "usage-.._a",
        "routing-.._a-0",
        "patches-.._a-0",
        "daam-0",
    ]
    assert sorted(paths) == sorted((tmp_path / "new").iterdir())
    assert all(Image.open(path).convert("L").getextrema()[0] < 50 for path in paths)
    paths[-1].write_text("existing")
    del models["../a"]
    with pytest.raises(FileExistsError, match="daam-0"):
        analysis.save_figures(models, inputs[:1], pictures[:1], tmp_path / "new")
    assert paths[-1].read_text() == "existing"
    analysis.save_figures(models, inputs[:1], pictures[:1], tmp_path / "new", overwrite=True)
    assert Image.open(paths[-1]).format == "PNG"


def test_save_figures_reports_reasons_when_no_figure_applies(create_model, inputs, pictures, tmp_path):
    models = {"swin": create_model("swin_tiny_patch4_window7_224", adapter="arc")}
    with pytest.raises(
        analysis.NotApplicableError, match=r"(?s)no figure applies.*HyperAdapter.*class token"
    ):
        analysis.save_figures(models, inputs, pictures, tmp_path / "new")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("overrides", [HIERA, NEST])
def test_non_row_major_tokens_have_statistics_but_no_grid(create_model, overrides, tmp_path):
    model, pictures = create_model(**overrides, options={"blocks": [0]}), torch.rand(1, 3, 32, 32)
    with pytest.raises(analysis.NotApplicableError, match="row-major order"):
        analysis.patch_routing(model, pictures)
    paths = analysis.save_figures({"m": model}, pictures, pictures, tmp_path)
    assert [path.stem for path in paths] == ["entropy-m", "usage-m", "routing-m-0"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"inputs": torch.zeros(3, 32, 48)}, "non-empty batch"),
        ({"inputs": torch.full((2, 3, 32, 48), torch.nan)}, "NaN"),
        ({"pictures": torch.zeros(2, 3, 32, 48, dtype=torch.uint8)}, "float tensor"),
        ({"pictures": torch.zeros(2, 3, 48, 32)}, "to match inputs"),
        ({"pictures": -torch.ones(2, 3, 32, 48)}, "before normalization"),
        ({"titles": "ab"}, "one for each"),
        ({"site": "ffn"}, "Choose from"),
        (dict.fromkeys(["inputs", "pictures"], torch.zeros(17, 3, 32, 48)), "at most 16"),
    ],
)
def test_invalid_argument_is_rejected(create_model, inputs, pictures, overrides, message):
    with pytest.raises((ValueError, TypeError), match=message):
        analysis.plot_patch_grid(create_model(), **{"inputs": inputs, "pictures": pictures, **overrides})


def test_only_plots_import_matplotlib_and_none_imports_pyplot():
    script = """
import sys, pytest, timm, torch
sys.modules["matplotlib"] = None
import hyperpeft.analysis as analysis
torch.manual_seed(0)
model, x = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2), torch.rand(1, 3, 32, 32)
assert analysis.daam(model, x).any()
with pytest.raises(ImportError, match=r"pip install.*analysis"):
    analysis.plot_daam({"m": model}, x, x, blocks=[0])
del sys.modules["matplotlib"]
analysis.plot_daam({"m": model}, x, x, blocks=[0])
assert "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
