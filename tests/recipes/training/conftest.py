import pytest
from backbone_sources import serve_mock_hub


@pytest.fixture
def hub(tmp_path):
    with serve_mock_hub(tmp_path / "hub-cache") as server:
        yield server


@pytest.fixture(params=["local-dir", "hf-hub"])
def publish_backbone(request, hub):
    """A function that makes a saved backbone available from each source, and returns its --model value."""

    def publish(directory):
        if request.param == "local-dir":
            return f"local-dir:{directory}"
        hub.publish("timm/backbone", directory)
        return "hf-hub:timm/backbone"

    return publish
