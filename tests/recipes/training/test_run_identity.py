import json
import shutil
from dataclasses import asdict

import pytest
import timm
from timm.models._hub import save_for_hf

import hyperpeft
from hyperpeft import recipes
from hyperpeft.recipes.training.run_identity import canonicalize_settings, get_default_options


@pytest.mark.parametrize(
    ("adapter", "explicit"), [("hyper", {"hyperedges": 8}), ("lora", {"targets": "qkv"})]
)
def test_explicit_default_option_is_the_same_run(data, tiny, tmp_path, adapter, explicit):
    first = recipes.train(data, tmp_path, **tiny, adapter=adapter)
    assert recipes.train(data, tmp_path, **tiny, adapter=adapter, **explicit) == first
    with pytest.raises(FileExistsError, match="'rank': 4"):
        recipes.train(data, tmp_path, **tiny, adapter=adapter, rank=4)
    assert first["adapter_options"]["rank"] == 8


@pytest.mark.parametrize("adapter", ["hyper", "arc", "token", "none"])
def test_default_options_are_those_of_inject(adapter, tmp_path):
    hyperpeft.save_adapter(
        hyperpeft.inject(timm.create_model("test_vit"), adapter=adapter), tmp_path / "a.safetensors"
    )
    assert get_default_options(adapter) == hyperpeft.adapter_info(tmp_path / "a.safetensors")["options"]


def test_settings_that_older_runs_lack_count_only_if_they_change_the_result():
    def get_identity(**changes):
        return canonicalize_settings(asdict(recipes.Settings(**changes)))

    assert get_identity(task="single-label", tensorboard=True) == get_identity()
    for name, value in {"task": "regression", "balance": True, "keep_best": True}.items():
        assert get_identity(**{name: value}).keys() - get_identity().keys() == {name}


def test_weights_in_a_model_directory_are_part_of_the_identity(data, tiny, tmp_path):
    settings = tiny | {"model": f"local-dir:{tmp_path / 'model'}", "checkpoint": None}
    save_for_hf(timm.create_model("test_vit"), tmp_path / "model", safe_serialization=True)
    result = recipes.train(data, tmp_path / "run", **settings)
    shutil.copytree(tmp_path / "run", tmp_path / "old-run")
    del result["overlap"], result["fingerprints"]["backbone"]  # As 0.4.0 wrote it.
    (tmp_path / "old-run/result.json").write_text(json.dumps(result))
    assert recipes.train(data, tmp_path / "old-run", **settings) == result | {
        "overlap": {"val": 0, "test": 0}
    }

    save_for_hf(timm.create_model("test_vit"), tmp_path / "model", safe_serialization=True)
    with pytest.raises(FileExistsError, match="data or weights changed"):
        recipes.train(data, tmp_path / "run", **settings)


def test_result_that_scored_its_overlap_is_not_returned(dataset, tiny, tmp_path):
    root = dataset()
    shutil.copy(root / "images/red/train0.png", root / "images/red/test0.png")
    result = recipes.train(root, tmp_path / "run", **tiny)
    del result["overlap"]
    (tmp_path / "run/result.json").write_text(json.dumps(result))
    with pytest.raises(FileExistsError, match="its scores include images that it had seen"):
        recipes.train(root, tmp_path / "run", **tiny)
