"""The description of the backbone that an adapter file does not contain, and its JSON form."""

from dataclasses import dataclass
from typing import Any

from ..core.fingerprint import HALF_DTYPES, PROJECTION_COUNT, TensorFingerprint
from ..core.structure import LayerDescription


@dataclass(frozen=True)
class BackboneFingerprint:
    tensors: dict[str, tuple[TensorFingerprint, ...]]  # As in `Baseline.fingerprints`.
    structure: dict[str, LayerDescription]  # Of the backbone and of the head.
    input_size: list[int] | None
    # The model before `inject`, onto which the file must load even if the user changed its head afterwards.
    base_has_classifier: bool
    base_global_pool: str | None
    modifications: list[str]  # Changes since `inject` that the user must repeat, for error messages.

    def to_json(self) -> dict[str, Any]:
        return {
            "tensors": {
                key: [_encode_tensor(each) for each in versions] for key, versions in self.tensors.items()
            },
            "structure": self.structure,
            "input_size": self.input_size,
            "base_has_classifier": self.base_has_classifier,
            "base_global_pool": self.base_global_pool,
            "modifications": self.modifications,
        }

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> BackboneFingerprint:
        try:
            tensors = {
                key: tuple(map(_decode_tensor, versions)) for key, versions in value["tensors"].items()
            }
            structure = {
                path: LayerDescription(str(kind), str(label), tuple(map(float, values)))
                for path, (kind, label, values) in value["structure"].items()
            }
            if not all(tensors.values()):
                raise ValueError("a tensor has no entry")
            input_size = None if value["input_size"] is None else [int(side) for side in value["input_size"]]
            base_head = bool(value["base_has_classifier"]), value["base_global_pool"]
            return cls(tensors, structure, input_size, *base_head, list(map(str, value["modifications"])))
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            raise ValueError(f"its fingerprint is damaged ({type(error).__name__}: {error})") from None


def _encode_tensor(fingerprint: TensorFingerprint) -> list[Any]:
    statistics = [] if fingerprint.norm is None else [fingerprint.norm, *fingerprint.projections]
    digests = [fingerprint.digest, *fingerprint.cast_digests]
    return [fingerprint.shape, digests, [float(f"{value:.8g}") for value in statistics]]


def _decode_tensor(entry: list[Any]) -> TensorFingerprint:
    shape, digests, statistics = entry
    if len(statistics) not in (0, 1 + PROJECTION_COUNT) or len(digests) not in (1, 1 + len(HALF_DTYPES)):
        raise ValueError(f"a tensor has {len(digests)} digests and {len(statistics)} statistics")
    digest, *cast_digests = map(str, digests)
    norm, *projections = map(float, statistics) if statistics else [None]
    return TensorFingerprint(tuple(map(int, shape)), digest, tuple(cast_digests), norm, tuple(projections))  # type: ignore[arg-type]
