"""The layout with a table of images and labels: a CSV file, or Hugging Face's metadata files."""

from .reader import find_metadata_tables, read_tables
from .rows import TABLE_SUFFIXES

__all__ = ["TABLE_SUFFIXES", "find_metadata_tables", "read_tables"]
