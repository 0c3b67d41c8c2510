"""Benchmarks over tasks, seeds and settings, and their reports."""
