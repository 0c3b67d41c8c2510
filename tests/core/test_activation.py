"""Several named adapters on one backbone."""

import asyncio
import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from models import create_images, create_swin, create_vit, randomize_trainable_parameters

import hyperpeft
from hyperpeft.core import lock


@pytest.fixture(params=[create_vit, create_swin])
def create_model(request):
    return request.param


@pytest.fixture
def model_and_logits(create_model):
    """A model with a 5-class HyperAdapter and an active 9-class ARC, and the logits of each name."""
    model = create_model(num_classes=7)
    logits = {None: model(create_images())}
    for name, kind, class_count in (("pets", "hyper", 5), ("cars", "arc", 9)):
        hyperpeft.inject(model, adapter=kind, name=name).reset_classifier(class_count)
        logits[name] = randomize_trainable_parameters(model).eval()(create_images())
    return model, logits


def assert_all_logits(model, logits):
    for name, expected in logits.items():
        hyperpeft.activate(model, name)
        assert torch.equal(model(create_images()), expected)
        assert model.num_classes == expected.shape[1]


def test_each_name_has_its_own_adapters_and_head(model_and_logits):
    model, logits = model_and_logits
    addresses = {key: parameter.data_ptr() for key, parameter in model.named_parameters() if "qkv" in key}
    assert_all_logits(model, logits)
    assert_all_logits(model, logits)
    assert addresses == {
        key: parameter.data_ptr() for key, parameter in model.named_parameters() if "qkv" in key
    }


def test_only_the_active_adapter_is_trainable(model_and_logits):
    model, _ = model_and_logits
    hyperpeft.activate(model, "pets")
    model(create_images()).sum().backward()
    assert all((parameter.grad is not None) == parameter.requires_grad for parameter in model.parameters())
    assert not any(parameter.requires_grad for key, parameter in model.named_parameters() if "cars" in key)
    hyperpeft.activate(model, None)
    assert not any(parameter.requires_grad for parameter in model.parameters())


def test_with_block_restores_the_adapter_and_its_flags_after_an_error(model_and_logits):
    model, logits = model_and_logits
    model.get_classifier().bias.requires_grad_(False)
    flags = {parameter: parameter.requires_grad for parameter in model.parameters()}

    def run_and_fail():
        with hyperpeft.activate(model, "pets"):
            raise KeyError(model(create_images()))

    with pytest.raises(KeyError) as error:
        run_and_fail()
    assert torch.equal(error.value.args[0], logits["pets"])
    assert torch.equal(model(create_images()), logits["cars"])
    assert flags == {parameter: parameter.requires_grad for parameter in model.parameters()}


def test_nested_blocks_restore_in_order(model_and_logits):
    model, logits = model_and_logits
    with hyperpeft.activate(model, "pets"):
        with hyperpeft.activate(model, None):
            hyperpeft.activate(model, "cars")
        assert torch.equal(model(create_images()), logits["pets"])
    assert torch.equal(model(create_images()), logits["cars"])


def test_backward_after_a_switch_raises_instead_of_dropping_gradients(model_and_logits):
    model, _ = model_and_logits
    with hyperpeft.activate(model, "pets"):
        loss = model(create_images()).sum()
    with pytest.raises(RuntimeError, match="no longer active"):
        loss.backward()


def test_base_model_can_run_between_forward_and_backward(model_and_logits):
    model, _ = model_and_logits
    student_logits = model(create_images())
    with hyperpeft.activate(model, None):
        teacher_logits = model(create_images())
    (student_logits.mean() - teacher_logits.mean()).square().backward()
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)


def test_inactive_adapter_is_constant_under_zero_gradients(model_and_logits):
    model, _ = model_and_logits
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)

    def train(name):
        hyperpeft.activate(model, name)
        optimizer.zero_grad(set_to_none=False)
        model(create_images()).square().mean().backward()
        optimizer.step()
        return model(create_images())

    expected = train("cars")
    assert not torch.equal(train("pets"), train("pets"))
    hyperpeft.activate(model, "cars")
    assert torch.equal(model(create_images()), expected)


def test_two_adapters_can_accumulate_gradients_for_one_step(model_and_logits):
    model, logits = model_and_logits
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for name in ("pets", "cars"):
        hyperpeft.activate(model, name)
        model(create_images()).square().mean().backward()
    optimizer.step()
    hyperpeft.activate(model, "pets")
    assert model(create_images()).square().mean() < logits["pets"].square().mean()


def test_inactive_heads_follow_casts_and_modes(model_and_logits):
    model, logits = model_and_logits
    model.double().train()
    for name in ("pets", None):
        hyperpeft.activate(model, name)
        assert model.head.training
        torch.testing.assert_close(model.eval()(create_images().double()).float(), logits[name])
        model.train()


def test_merge_requires_a_single_active_adapter(model_and_logits):
    model, logits = model_and_logits
    with pytest.raises(ValueError, match="would invalidate the others"):
        hyperpeft.merge_arc(model)
    hyperpeft.activate(hyperpeft.remove(model, "pets"), None)
    with pytest.raises(ValueError, match="not active"):
        hyperpeft.merge_arc(model)
    hyperpeft.activate(model, "cars")
    torch.testing.assert_close(hyperpeft.merge_arc(model)(create_images()), logits["cars"])


def test_removing_the_active_adapter_activates_the_base_model(model_and_logits):
    model, logits = model_and_logits
    assert torch.equal(hyperpeft.remove(model, "cars")(create_images()), logits[None])
    hyperpeft.activate(model, "pets")
    assert torch.equal(model(create_images()), logits["pets"])


@pytest.mark.parametrize("inference_scope", ["nothing", "loading", "model creation and loading"])
def test_files_of_several_names_load_into_one_backbone(
    model_and_logits, create_model, inference_scope, tmp_path
):
    model, logits = model_and_logits
    with torch.inference_mode("creation" in inference_scope):
        loaded = create_model(num_classes=7)
    for name in ("pets", "cars"):
        hyperpeft.save_adapter(model, tmp_path / name, name=name)
        with torch.inference_mode("loading" in inference_scope):
            hyperpeft.load_adapter(loaded, tmp_path / name, name=name)
    with torch.set_grad_enabled("creation" not in inference_scope):
        assert_all_logits(loaded, logits)
        assert loaded(create_images()).requires_grad == ("creation" not in inference_scope)


def test_unknown_and_duplicate_names_are_refused(model_and_logits, tmp_path):
    def save(model, name):
        hyperpeft.save_adapter(model, tmp_path / name, name=name)

    model, logits = model_and_logits
    for function in (hyperpeft.activate, hyperpeft.remove, save):
        with pytest.raises(ValueError, match="no adapter 'dogs', only 'pets', 'cars'"):
            function(model, "dogs")
    with pytest.raises(ValueError, match="already has an adapter 'pets'"):
        hyperpeft.inject(model, name="pets")
    assert torch.equal(model(create_images()), logits["cars"])


def test_second_adapter_is_refused_on_an_unfrozen_backbone():
    model = hyperpeft.inject(create_vit())
    model.norm.requires_grad_(True)
    with pytest.raises(ValueError, match=r"norm\.weight is unfrozen"):
        hyperpeft.inject(model, name="second")


@pytest.mark.parametrize("saved_name", ["pets", "cars", None])
@pytest.mark.parametrize("active_name", ["pets", "cars", None])
def test_state_dict_restores_each_head_whichever_adapter_is_active(model_and_logits, saved_name, active_name):
    model, logits = model_and_logits
    hyperpeft.activate(model, saved_name)
    state_dict = copy.deepcopy(model.state_dict())
    for name in ("pets", "cars"):
        hyperpeft.activate(model, name)
        randomize_trainable_parameters(model)
    hyperpeft.activate(model, active_name)
    model.load_state_dict(state_dict)
    assert_all_logits(model, logits)


def count_function_calls(function):
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return len(events)


@pytest.mark.parametrize("method", ["inject", "load_adapter"])
def test_cost_of_adding_an_adapter_is_independent_of_the_adapter_count(method, tmp_path):
    def add_adapter(name):
        if method == "inject":
            hyperpeft.inject(model, adapter="arc", rank=1, name=name)
        else:
            hyperpeft.load_adapter(model, tmp_path / "adapter", name=name)

    hyperpeft.save_adapter(hyperpeft.inject(create_vit(depth=1), adapter="arc", rank=1), tmp_path / "adapter")
    model = create_vit(depth=1)
    call_counts = [
        count_function_calls(lambda index=index: add_adapter(f"task{index}")) for index in range(25)
    ]
    assert min(call_counts[-3:]) <= 1.01 * min(call_counts[2:5])


def test_with_blocks_in_several_threads_give_their_own_logits(model_and_logits, tmp_path):
    model, logits = model_and_logits

    def serve(name):
        for _ in range(15):
            with hyperpeft.activate(model, name), torch.no_grad():
                assert torch.equal(model(create_images()), logits[name])

    def save_repeatedly():
        for _ in range(5):
            hyperpeft.save_adapter(model, tmp_path / "concurrent", name="pets")
            assert (tmp_path / "concurrent").read_bytes() == (tmp_path / "expected").read_bytes()

    hyperpeft.save_adapter(model, tmp_path / "expected", name="pets")
    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            for future in [pool.submit(save_repeatedly), *(pool.submit(serve, name) for name in logits)]:
                future.result()
    finally:
        sys.setswitchinterval(switch_interval)
    assert torch.equal(model(create_images()), logits["cars"])
    assert_all_logits(model, logits)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_switch_between_activate_and_its_block_is_undone(model_and_logits, order):
    """Two threads can both call activate before either enters its block."""
    model, logits = model_and_logits
    activations = [(name, hyperpeft.activate(model, name)) for name in ("pets", None)]
    for index in order:
        name, activation = activations[index]
        with activation:
            assert torch.equal(model(create_images()), logits[name])
    assert torch.equal(model(create_images()), logits["cars"])


def test_switch_from_another_thread_times_out_during_a_block(model_and_logits, monkeypatch):
    model, logits = model_and_logits
    monkeypatch.setattr(lock, "SCOPE_TIMEOUT_SECONDS", 0.01)
    with hyperpeft.activate(model, "pets"), ThreadPoolExecutor(1) as pool:
        for function, name in ((hyperpeft.activate, "cars"), (hyperpeft.remove, "pets")):
            with pytest.raises(RuntimeError, match="another thread has been inside"):
                pool.submit(function, model, name).result()
        assert torch.equal(model(create_images()), logits["pets"])


def test_block_can_be_closed_by_another_thread(model_and_logits):
    """A web framework may run the two halves of a generator dependency on different threads."""
    model, logits = model_and_logits
    activation = hyperpeft.activate(model, "pets")
    thread = threading.Thread(target=activation.__enter__)
    thread.start()
    thread.join()
    activation.__exit__(None, None, None)
    assert torch.equal(model(create_images()), logits["cars"])


def test_switch_from_another_asyncio_task_raises_during_a_block(model_and_logits):
    model, logits = model_and_logits

    async def serve(name):
        with hyperpeft.activate(model, name):
            await asyncio.sleep(0)
            return model(create_images())

    async def serve_both():
        return await asyncio.gather(serve("pets"), serve(None), return_exceptions=True)

    first, second = asyncio.run(serve_both())
    assert torch.equal(first, logits["pets"])
    assert "another asyncio task" in str(second)
