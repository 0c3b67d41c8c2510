import pytest
from PIL import Image

from hyperpeft import recipes


def test_explain_draws_adapters_side_by_side(trained, data, tmp_path):
    image = data / "images/red/val0.png"
    (tmp_path / "daam-0.png").write_text("earlier")
    with pytest.raises(FileExistsError, match="--overwrite"):
        recipes.explain(trained(), image, tmp_path)
    paths = recipes.explain([trained(), trained("arc")], image, tmp_path, overwrite=True)
    assert {path.stem.split("-")[0] for path in paths} == {"entropy", "usage", "routing", "patches", "daam"}
    assert {Image.open(path).format for path in paths} == {"PNG"}
