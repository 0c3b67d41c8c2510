import pytest

from hyperpeft import recipes
from hyperpeft.recipes import Settings
from hyperpeft.recipes.defaults import get_default_batch_size


def resolve_settings(protocol="vtab", **settings):
    return Settings(**settings).resolve_defaults(protocol)


def test_paper_recipe_has_the_published_values():
    paper = resolve_settings(recipe="paper")
    assert (paper.epochs, paper.batch_size, paper.lr, paper.weight_decay) == (100, 64, 1e-3, 1e-4)
    assert (paper.optimizer, paper.label_smoothing) == ("adamw", 0)
    assert (paper.adapter, paper.consistency, paper.head_lr) == ("hyper", 0, None)
    assert resolve_settings("fewshot", recipe="paper").lr == 5e-3


@pytest.mark.parametrize(("adapter", "lr"), [("hyper", 3e-3), ("arc", 3e-3), ("full", 3e-4)])
def test_adamw_has_a_lower_default_learning_rate(adapter, lr):
    assert resolve_settings(adapter=adapter, optimizer="adamw").lr == lr


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"adapter": "hyper"}, {"self_loop": True, "noise": 0.5}),
        ({"options": {"self_loop": False, "noise": 0}}, {"self_loop": False, "noise": 0}),
        (
            {"options": {"rank": 4}},
            {"rank": 4, "dropout": 0, "sharing": "none", "symmetric": False, "noise": 0.5},
        ),
        ({"adapter": "token"}, {"noise": 0.5}),
        ({"recipe": "paper"}, {}),
        ({"adapter": "arc", "recipe": "paper"}, {}),
    ],
)
def test_only_the_default_recipe_overrides_adapter_options(settings, expected):
    assert resolve_settings(**settings).options == expected


@pytest.mark.parametrize(
    ("options", "adapter"),
    [({}, "arc"), ({"rank": 4}, "arc"), ({"hyperedges": 4}, "hyper"), ({"scale": 2}, "hyper")],
)
def test_default_adapter_accepts_the_given_options(options, adapter):
    assert resolve_settings(options=options).adapter == adapter


@pytest.mark.parametrize(
    ("settings", "expected"), [({}, 2.5e-3), ({"lr": 1e-3}, 1e-3), ({"head_lr": 0.1}, 0.1)]
)
def test_default_head_rate_is_capped(settings, expected):
    assert resolve_settings(**settings).head_lr == expected


def test_head_rate_is_rejected_under_adamw():
    with pytest.raises(ValueError, match=r"head_lr=0\.1 needs optimizer='muon'"):
        resolve_settings(adapter="none", head_lr=0.1)


@pytest.mark.parametrize(
    ("image_count", "expected"), [(1, 8), (399, 8), (400, 16), (799, 16), (800, 32), (10**6, 32)]
)
def test_default_batch_size_grows_with_the_dataset(image_count, expected):
    assert get_default_batch_size(image_count) == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({}, 8), ({"batch_size": 32}, 32), ({"adapter": "none"}, 32), ({"recipe": "paper"}, 64)],
)
def test_small_dataset_lowers_only_the_default_batch_size_of_an_adapter(
    data, tiny, tmp_path, changes, expected
):
    settings = tiny | {"batch_size": None, "epochs": 1} | changes
    result = recipes.train(data, tmp_path, **settings)
    assert result["settings"]["batch_size"] == expected
    assert recipes.train(data, tmp_path, **settings) == result
