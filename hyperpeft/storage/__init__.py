"""Adapter files. docs/file-format.md describes them."""

from .format import adapter_info
from .load import load_adapter
from .save import save_adapter

__all__ = ["adapter_info", "load_adapter", "save_adapter"]
