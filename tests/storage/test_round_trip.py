"""After any sequence of user actions, a saved adapter gives the same outputs on the original model."""

import copy
import tempfile
from pathlib import Path

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from models import KINDS, create_images, create_swin, create_vit, randomize_trainable_parameters
from storage.helpers import get_backbone_keys, run_training_steps

import hyperpeft

BASE_MODELS = {"vit": create_vit(depth=2), "swin": create_swin(depths=(1, 1))}
PATTERNS = st.sampled_from(["norm", "pos", "patch_embed", "attn", "bias", ""])
NAMES = ("first", "second")


class AdapterLifeCycle(RuleBasedStateMachine):
    @initialize(family=st.sampled_from(list(BASE_MODELS)), kinds=st.tuples(*[st.sampled_from(KINDS)] * 2))
    def inject(self, family, kinds):
        torch.manual_seed(0)
        self.base_model, self.dtype = BASE_MODELS[family], torch.float32
        self.model = copy.deepcopy(self.base_model)
        for class_count, (name, kind) in enumerate(zip(NAMES, kinds, strict=True), 3):
            hyperpeft.inject(self.model, adapter=kind, name=name, rank=2).reset_classifier(class_count)
            randomize_trainable_parameters(self.model).eval()
        self.names, self.checkpoint = list(NAMES), None
        self.directory = tempfile.TemporaryDirectory()
        self.path = Path(self.directory.name, "adapter.safetensors")

    def teardown(self):
        if hasattr(self, "directory"):
            self.directory.cleanup()

    def get_base_parameters(self, pattern=""):
        keys = [key for key, _ in self.base_model.named_parameters() if not key.startswith("head.")]
        return {key: self.model.get_parameter(key) for key in keys if pattern in key}

    @rule(pattern=PATTERNS, requires_grad=st.booleans())
    def freeze_or_unfreeze(self, pattern, requires_grad):
        for parameter in self.get_base_parameters(pattern).values():
            parameter.requires_grad_(requires_grad)

    @rule(lr=st.sampled_from([1e-6, 1e-2]))
    def step(self, lr):
        run_training_steps(self.model, 1, lr, create_images().to(self.dtype))

    @rule(pattern=PATTERNS, index=st.integers(0, 10**6), change=st.sampled_from([1e-6, 1e-2, 1.0]))
    def edit_one_element(self, pattern, index, change):
        parameters = list(self.get_base_parameters(pattern).values())
        values = parameters[index % len(parameters)].data.view(-1)
        values[index % len(values)] += change

    @rule(dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.float64]))
    def cast(self, dtype):
        self.model.to(dtype)
        self.dtype = dtype

    @rule()
    def store_checkpoint(self):
        self.checkpoint = copy.deepcopy(self.model.state_dict())

    @precondition(lambda self: self.checkpoint is not None)
    @rule()
    def load_state_dict(self):
        self.model.load_state_dict(self.checkpoint)

    @rule(index=st.integers(0, 1))
    def activate(self, index):
        hyperpeft.activate(self.model, self.names[index % len(self.names)])

    @rule()
    def continue_from_file(self):
        hyperpeft.save_adapter(self.model, self.path)
        self.model = hyperpeft.load_adapter(copy.deepcopy(self.base_model), self.path)
        self.names, self.checkpoint, self.dtype = ["default"], None, torch.float32

    @invariant()
    def file_reproduces_the_model(self):
        hyperpeft.save_adapter(self.model, self.path)
        loaded = hyperpeft.load_adapter(copy.deepcopy(self.base_model), self.path)
        saved_keys = get_backbone_keys(self.path)
        for key, parameter in self.get_base_parameters().items():
            original = self.base_model.get_parameter(key)
            if key in saved_keys:
                assert parameter.requires_grad or not torch.equal(parameter.float(), original), key
                continue
            # A cast is no change, so apply the tensor's cast. It must be the only difference.
            casts = [original.to(dtype).float() for dtype in (torch.float32, torch.bfloat16, torch.float16)]
            matches = [cast for cast in casts if torch.equal(cast, parameter.float())]
            assert matches, key
            loaded.get_parameter(key).data.copy_(matches[0])
        inputs = create_images()
        assert torch.equal(loaded(inputs), copy.deepcopy(self.model).float()(inputs))


TestAdapterLifeCycle = AdapterLifeCycle.TestCase
TestAdapterLifeCycle.settings = settings(max_examples=15, stateful_step_count=12)
