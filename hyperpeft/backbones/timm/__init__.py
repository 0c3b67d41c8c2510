"""The models of timm."""

from .library import TimmLibrary, is_ema_wrapper

__all__ = ["TimmLibrary", "is_ema_wrapper"]
