"""The features of hyperpeft on the models of transformers, torchvision and open_clip."""

import copy
from functools import cache

import pytest
import torch
from lean_training.common import count_quantized_tensors, record_saved_tensors
from library_variants import (
    DUAL,
    LIBRARY_VARIANTS,
    VIT,
    compute_outputs,
    create_transformers_model,
    define_transformers_variant,
)
from models import compute_relative_error, create_images, create_vit, randomize_trainable_parameters
from stacks.common import assert_logits_and_gradients_close, get_trainable_parameters, inject_random_adapter
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import hyperpeft
from hyperpeft import analysis
from hyperpeft.backbones.spec import Interceptor, after, before
from hyperpeft.core.proxy import ModuleProxy

# One for each structure of a block.
DISTINCT_VARIANTS = [
    *("hf-vit", "hf-beit", "hf-dinov3-gated", "hf-clip", "hf-swin", "hf-swinv2"),
    *("torchvision-vit", "torchvision-swinv2", "open-clip"),
]


@cache
def get_cached_model(variant):
    return LIBRARY_VARIANTS[variant].build()


def create_base_model(variant):
    return copy.deepcopy(get_cached_model(variant))


def create_adapted_model(variant):
    model = inject_random_adapter(create_base_model(variant), "hyper", cls_update="mean")
    return model, LIBRARY_VARIANTS[variant].create_images()


def run_step(model, x):
    """The outputs and the gradients of the trainable parameters, with seeded stochastic depth."""
    model.zero_grad()
    torch.manual_seed(0)
    outputs = compute_outputs(model, x)
    outputs.sin().sum().backward()
    return outputs.detach(), torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def list_trainable_names(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize("variant", DISTINCT_VARIANTS)
def test_autocast_output_is_unchanged_by_injection(variant):
    base_model, x = (
        create_base_model(variant).requires_grad_(False),
        LIBRARY_VARIANTS[variant].create_images(),
    )
    with torch.no_grad(), torch.autocast("cpu"):
        expected = compute_outputs(base_model, x)
        assert torch.equal(compute_outputs(hyperpeft.inject(base_model), x), expected)


@pytest.mark.parametrize("variant", DISTINCT_VARIANTS)
def test_lean_approximates_the_gradients(variant):
    model, x = create_adapted_model(variant)
    outputs, gradients = run_step(model.train(), x)
    lean_outputs, lean_gradients = run_step(hyperpeft.lean(model), x)
    assert compute_relative_error(lean_outputs, outputs) < 1e-5
    assert 1e-6 < compute_relative_error(lean_gradients, gradients) < 0.03


@pytest.mark.skipif(not hasattr(torch.overrides, "redispatch_function"), reason="torch cannot intercept it")
def test_lean_quantizes_multi_head_attention_like_separate_projections():
    counts = []
    for variant in ("torchvision-vit", "hf-vit"):
        model, x = create_adapted_model(variant)
        with record_saved_tensors() as saved_tensors:
            compute_outputs(hyperpeft.lean(model).train(), x)
        counts.append(count_quantized_tensors(saved_tensors))
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("variant", "graph_count"),
    [("hf-dinov2", 1), ("hf-dinov3-gated", 1), ("hf-swin", 4), ("torchvision-vit", 1), ("open-clip", 1)],
)
def test_equal_blocks_share_one_compiled_graph(variant, graph_count):
    torch.compiler.reset()
    model, x = create_adapted_model(variant)
    expected, graphs = run_step(model, x), []
    hyperpeft.compile_blocks(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_logits_and_gradients_close(run_step(model, x), expected)
    assert len(graphs) == graph_count


def test_compiled_blocks_still_return_attention_weights():
    model, x = create_adapted_model("hf-vit")
    model.set_attn_implementation("eager")
    expected = model(x, output_attentions=True).attentions
    attentions = hyperpeft.compile_blocks(model, backend="eager")(x, output_attentions=True).attentions
    assert len(attentions) == 2
    torch.testing.assert_close(attentions, expected)


@pytest.mark.parametrize(
    ("variant", "mode"),
    [
        *(("hf-dinov2", "non-reentrant"), ("hf-clip", "reentrant"), ("hf-swinv2", "reentrant")),
        *(("hf-depth-anything", "reentrant"), ("open-clip", "inline"), ("torchvision-vit", "wrapper")),
    ],
)
def test_checkpointing_repeats_the_adapters_and_preserves_gradients(variant, mode):
    model, x = create_adapted_model(variant)
    expected, calls = run_step(model.train(), x), []
    if mode == "inline":
        model.set_grad_checkpointing()
    elif mode == "wrapper":
        apply_activation_checkpointing(model, check_fn=lambda module: hasattr(module, "self_attention"))
    else:
        model.activation_checkpointing_enable({"use_reentrant": mode == "reentrant"})
    assert_logits_and_gradients_close(run_step(model, x), expected)
    hyperpeft.summary(model).sites[0].adapter.register_forward_pre_hook(lambda *_: calls.append(None))
    run_step(model, x)
    assert len(calls) == 2


@pytest.mark.parametrize("variant", LIBRARY_VARIANTS)
def test_each_row_of_a_mixed_batch_equals_its_own_adapter(variant):
    model, names = create_adapted_model(variant)[0], ["other", None, "default"]
    inject_random_adapter(model, "arc", seed=2, name="other")
    x, expected = LIBRARY_VARIANTS[variant].create_images(3), []
    for index, name in enumerate(names):
        with hyperpeft.activate(model, name):
            expected.append(compute_outputs(model, x)[index])
    with hyperpeft.select_adapters(model, names):
        torch.testing.assert_close(compute_outputs(model, x), torch.stack(expected), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("variant", ["hf-vit", "open-clip"])
def test_checkpointed_blocks_train_the_selected_adapter(variant):
    model, x = create_adapted_model(variant)
    expected = run_step(model.train(), x)
    inject_random_adapter(model, "token", name="other")
    model.set_grad_checkpointing() if variant == "open-clip" else model.activation_checkpointing_enable()
    with hyperpeft.select_adapters(model, "default"):
        outputs, gradients = run_step(model, x)
    assert_logits_and_gradients_close((outputs, gradients.sort()[0]), (expected[0], expected[1].sort()[0]))


def test_loss_of_a_selection_uses_the_class_count_of_each_row():
    model, x = create_adapted_model("hf-vit")
    hyperpeft.inject(model, name="other").classifier = nn.Linear(32, 3)
    labels, losses = torch.tensor([4, 2]), []
    for index, name in enumerate(["default", "other"]):
        with hyperpeft.select_adapters(model, name):
            losses.append(model(x[[index]], labels=labels[[index]]).loss)
    with hyperpeft.select_adapters(model, ["default", "other"]):
        torch.testing.assert_close(model(x, labels=labels).loss, sum(losses) / 2)
        with pytest.raises(ValueError, match="cannot compute one loss"):
            model(x, labels=torch.ones(2, 5))
    assert model.config.num_labels == 3


@pytest.mark.parametrize("variant", ["hf-vit", "hf-vit-bare"])
def test_selections_record_each_hidden_state_once(variant):
    model, x = create_adapted_model(variant)
    for _ in range(2):
        with hyperpeft.select_adapters(model, "default"):
            assert len(model(x, output_hidden_states=True).hidden_states) == 3
    assert len(model(x, output_hidden_states=True).hidden_states) == 3


@pytest.mark.parametrize("variant", ["hf-clip", "open-clip"])
def test_text_tower_is_frozen_and_unadapted(variant):
    model, _ = create_adapted_model(variant)
    names = list_trainable_names(model)
    assert names
    assert all(name.startswith(("vision_model.", "visual.")) and ".adapters." in name for name in names)
    assert len(hyperpeft.summary(model).sites) == 4


@pytest.mark.parametrize("variant", ["hf-dpt", "hf-depth-anything"])
def test_decoder_trains_and_belongs_to_the_adapter_name(variant):
    base_model, (model, x) = create_base_model(variant), create_adapted_model(variant)
    decoder_names = {name for name, _ in base_model.named_parameters() if name.startswith(("neck.", "head."))}
    assert {name for name in list_trainable_names(model) if ".adapters." not in name} == decoder_names
    expected = compute_outputs(model, x)
    inject_random_adapter(model, "token", seed=2, name="other")
    with hyperpeft.activate(model, "default"):
        assert torch.equal(compute_outputs(model, x), expected)
    with hyperpeft.activate(model, None):
        torch.testing.assert_close(compute_outputs(model, x), compute_outputs(base_model, x))


def test_unlisted_model_around_a_supported_one_trains_its_own_layers():
    decoder = {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1, "decoder_intermediate_size": 8}
    model = hyperpeft.inject(create_transformers_model("ViTMAEForPreTraining", VIT | decoder))
    assert {site.path for site in hyperpeft.summary(model).sites} == {"layers.0", "layers.1"}
    assert "decoder.decoder_pred.weight" in list_trainable_names(model)


def test_each_name_has_its_own_labels_for_the_loss(tmp_path):
    model, x, labels = hyperpeft.inject(create_base_model("hf-vit")), create_images(), torch.tensor([1, 0])
    model.config.id2label = original_labels = dict(enumerate("abcde"))
    hyperpeft.inject(model, name="other").classifier = nn.Linear(32, 3)
    hyperpeft.save_adapter(model, path := tmp_path / "adapter.safetensors")
    loaded = hyperpeft.load_adapter(create_base_model("hf-vit"), path)
    for each in (model, loaded):
        outputs = each(x, labels=labels)
        assert (each.config.num_labels, each.num_labels, outputs.logits.shape) == (3, 3, (2, 3))
        torch.testing.assert_close(outputs.loss, nn.functional.cross_entropy(outputs.logits, labels))
    hyperpeft.activate(model, "default")
    assert model.config.id2label == original_labels
    assert hyperpeft.remove(loaded).config.num_labels == 5


def test_failed_load_leaves_the_config_unchanged(tmp_path):
    model = hyperpeft.inject(create_base_model("hf-vit"))
    model.classifier = nn.Sequential(nn.Linear(32, 3))
    hyperpeft.save_adapter(model, path := tmp_path / "adapter.safetensors")
    base_model = create_base_model("hf-vit")
    with pytest.raises(ValueError, match="pass such a module as `head`"):
        hyperpeft.load_adapter(base_model, path)
    assert base_model.config.num_labels == 5
    hyperpeft.load_adapter(base_model, path, head=model.classifier)
    assert base_model.config.num_labels == 3


@pytest.mark.parametrize("head_path", ["heads.head", "heads"])
def test_torchvision_head_that_is_assigned_after_injection_reloads(head_path, tmp_path):
    model = hyperpeft.inject(create_base_model("torchvision-vit"))
    model.set_submodule(head_path, nn.Linear(32, 3))
    hyperpeft.save_adapter(randomize_trainable_parameters(model), path := tmp_path / "adapter.safetensors")
    head = model.heads if head_path == "heads" else None
    loaded = hyperpeft.load_adapter(create_base_model("torchvision-vit"), path, head=head)
    assert torch.equal(loaded(create_images()), model(create_images()))


@pytest.mark.parametrize(
    ("variant", "child", "class_name", "config"),
    [("hf-vit", "vit", "ViTModel", VIT), ("hf-clip", "vision_model", "CLIPVisionModel", VIT)],
)
def test_file_of_a_larger_model_loads_into_the_bare_model(variant, child, class_name, config, tmp_path):
    model, x = create_adapted_model(variant)
    hyperpeft.save_adapter(model, path := tmp_path / "adapter.safetensors")
    bare_model = create_transformers_model(class_name, config).eval()
    with pytest.raises(ValueError, match="another backbone"):
        hyperpeft.load_adapter(bare_model, path)
    bare_model.load_state_dict(get_cached_model(variant).get_submodule(child).state_dict(), strict=False)
    expected = compute_outputs(model.get_submodule(child), x)
    assert torch.equal(compute_outputs(hyperpeft.load_adapter(bare_model, path), x), expected)


def test_randomly_initialized_pooler_is_frozen_and_restored(tmp_path):
    model, x = create_adapted_model("hf-vit-bare")
    assert all(".adapters." in name for name in list_trainable_names(model))
    hyperpeft.save_adapter(model, path := tmp_path / "adapter.safetensors")
    loaded = create_base_model("hf-vit-bare")
    loaded.pooler.dense.reset_parameters()
    assert torch.equal(hyperpeft.load_adapter(loaded, path)(x).pooler_output, model(x).pooler_output)


def test_attention_pooling_of_siglip_is_not_a_trainable_head():
    model = hyperpeft.inject(create_transformers_model("SiglipVisionModel", VIT))
    assert all(".adapters." in name for name in list_trainable_names(model))


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_masked_patches_do_not_affect_the_logits(implementation):
    model, x = create_adapted_model("hf-vit")
    model.set_attn_implementation(implementation)
    mask = (torch.arange(17) < 13).expand(2, -1)
    expected = model(x, attention_mask=mask).logits
    x[:, :, 24:] = 7
    torch.testing.assert_close(model(x, attention_mask=mask).logits, expected)


@pytest.mark.parametrize(("kind", "placement"), [("hyper", "parallel"), ("token", "post"), ("arc", "pre")])
def test_timm_and_transformers_vits_give_equal_logits(kind, placement):
    timm_model = create_vit(embed_dim=32, depth=2, mlp_ratio=1.5)
    model = LIBRARY_VARIANTS["hf-vit"].build(layer_norm_eps=1e-6)
    renames = {
        "vit.embeddings.position_embeddings": "pos_embed",
        "vit.embeddings.patch_embeddings.projection": "patch_embed.proj",
        **{"vit.embeddings.": "", "vit.layers": "blocks", "vit.layernorm": "norm", "classifier": "head"},
        **{"layernorm_before": "norm1", "layernorm_after": "norm2", "attention.o_proj": "attn.proj"},
    }
    tensors = model.state_dict()
    for key in [key for key in tensors if "q_proj" in key]:
        parts = [tensors.pop(key.replace("q_proj", f"{name}_proj")) for name in "qkv"]
        tensors[key.replace("attention.q_proj", "attn.qkv")] = torch.cat(parts)
    for old, new in renames.items():
        tensors = {key.replace(old, new): tensor for key, tensor in tensors.items()}
    timm_model.load_state_dict(tensors)
    base_logits = model(x := create_images()).logits
    inject_random_adapter(timm_model, kind, placement=placement)
    hyperpeft.inject(model, placement, adapter=kind, rank=4, dropout=0.0)
    tensors = {
        key.replace("blocks.", "vit.layers.").replace("head.", "classifier."): parameter
        for key, parameter in get_trainable_parameters(timm_model).items()
    }
    assert tensors.keys() == list_trainable_names(model)
    model.load_state_dict(tensors, strict=False)
    torch.testing.assert_close(model(x).logits, timm_model(x), rtol=1e-4, atol=1e-5)
    assert not torch.allclose(model(x).logits, base_logits)


@pytest.mark.parametrize(
    ("variant", "grid_shape"),
    [("hf-clip", (4, 4)), ("hf-dinov3", (4, 4)), ("torchvision-swin", (10, 10)), ("open-clip", (4, 4))],
)
def test_patch_routing_has_the_grid_of_the_image(variant, grid_shape):
    assert analysis.patch_routing(*create_adapted_model(variant))[0, "attn"].shape == (2, *grid_shape, 8)


def test_shuffled_patches_of_mae_are_not_mapped_to_a_grid():
    model = hyperpeft.inject(LIBRARY_VARIANTS["hf-mae"].build(mask_ratio=0.0))
    with pytest.raises(analysis.NotApplicableError, match="MAE shuffles"):
        analysis.patch_routing(model, create_images())


@pytest.mark.parametrize(
    ("class_name", "config", "block_name"),
    [("IJepaModel", VIT, "IJepaLayer"), ("CLIPTextModel", DUAL["text_config"], "CLIPEncoderLayer")],
)
def test_unsupported_model_is_rejected_by_name(class_name, config, block_name):
    model = define_transformers_variant(class_name, config).build()
    classes = [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match=f"cannot adapt {class_name}: .*{block_name}"):
        hyperpeft.inject(model)
    assert [type(module) for module in model.modules()] == classes
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_timm_model_is_the_backbone_beside_a_model_of_another_library():
    model = nn.ModuleDict({"teacher": create_base_model("torchvision-vit"), "student": create_vit()})
    assert hyperpeft.summary(hyperpeft.inject(model)).sites[0].path == "blocks.0"


def test_proxy_intercepts_keyword_arguments_and_tuple_outputs():
    class Layer(nn.Module):
        def forward(self, hidden_states, bias):
            return hidden_states + bias, bias

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = Layer()

        def forward(self, x):
            return self.layer(bias=1, hidden_states=x)

    interceptors = [Interceptor(before("layer"), lambda x: x * 10), Interceptor(after("layer"), lambda x: -x)]
    assert ModuleProxy(Block(), interceptors, {})(2) == (-21, 1)
