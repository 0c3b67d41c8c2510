"""Helpers that know neither adapters nor model libraries."""
