"""Rank a repository's files for an issue, and build the context bundle that a model reads."""

from patchloop.context.bundle import Bundle, BundledFile, build_bundle
from patchloop.context.results import RankedFile, Symbol
from patchloop.context.search import locate

__all__ = ["Bundle", "BundledFile", "RankedFile", "Symbol", "build_bundle", "locate"]
