"""Cheaper training of a frozen backbone. docs/lean.md explains it."""

from .apply import lean

__all__ = ["lean"]
