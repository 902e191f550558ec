"""Measure the agent on real fixes, with tests that are hidden from it."""
