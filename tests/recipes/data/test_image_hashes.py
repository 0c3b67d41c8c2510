import base64
import hashlib

from hypothesis import given
from hypothesis import strategies as st

from hyperpeft.recipes.data import (
    RunImageHashes,
    Sample,
    inspect_images,
)
from hyperpeft.recipes.data.inspection import ImageSummary


def test_hash_encoding_is_stable(tmp_path):
    """Adapter files store these values."""
    (tmp_path / "a.ppm").write_bytes(b"P6 2 1 255 abcdef")
    samples = [Sample(str(tmp_path / "a.ppm"), 0)]
    stored = RunImageHashes.from_splits({"train": samples}, inspect_images(samples)).to_dict()
    digests = [hashlib.sha256(data).digest()[:6] for data in (b"P6 2 1 255 abcdef", b"(1, 2, 3)abcdef")]
    assert stored == {"train": base64.b64encode(b"".join(sorted(digests))).decode()}


HASHES = st.binary(min_size=32, max_size=32)


@given(st.lists(st.tuples(HASHES, HASHES), min_size=1))
def test_either_hash_identifies_a_stored_image(hash_pairs):
    summaries = {str(index): ImageSummary(*pair, None) for index, pair in enumerate(hash_pairs)}
    stored = RunImageHashes.from_splits(
        {"train": [Sample(path, 0) for path in summaries]}, summaries
    ).to_dict()
    assert len(stored["train"]) <= 16 * len(summaries)
    restored, other_hash = RunImageHashes.from_dict(stored), b"unrelated"
    for image in summaries.values():
        assert restored.contains("train", image._replace(file_hash=other_hash))
        assert restored.contains("train", image._replace(pixel_hash=other_hash))
    assert not restored.contains("train", ImageSummary(other_hash, other_hash, None))
