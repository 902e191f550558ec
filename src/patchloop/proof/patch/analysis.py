"""All that syntax shows about a patch."""

from collections.abc import Mapping
from dataclasses import dataclass

from patchloop.proof.patch.change import Change
from patchloop.proof.patch.coverage_settings import read_coverage_settings
from patchloop.proof.patch.source_changes import SourceChanges, analyze_source
from patchloop.proof.patch.test_changes import TestChanges, analyze_tests


@dataclass(frozen=True, eq=False)
class PatchAnalysis:
    change: Change
    base: Mapping[str, bytes]  # every file of the base commit
    source: SourceChanges
    tests: TestChanges


def analyze_patch(change: Change, base: Mapping[str, bytes]) -> PatchAnalysis:
    source = analyze_source(change, read_coverage_settings(base))
    return PatchAnalysis(change, base, source, analyze_tests(change, base, source))
