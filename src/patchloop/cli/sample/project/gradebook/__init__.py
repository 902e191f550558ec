"""Sums up the grades of a class."""
