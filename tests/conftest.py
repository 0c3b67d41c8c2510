import pytest
import torch
from hypothesis import settings
from timm.layers import set_reentrant_ckpt, use_reentrant_ckpt

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # The suite runs one worker per core.


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(params=[False, True], ids=["non-reentrant", "reentrant"])
def select_checkpointing(request):
    """Select the checkpointing implementation that timm's `set_grad_checkpointing` uses."""
    was_reentrant = use_reentrant_ckpt()
    set_reentrant_ckpt(request.param)
    yield
    set_reentrant_ckpt(was_reentrant)
