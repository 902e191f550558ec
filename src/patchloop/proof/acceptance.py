"""Turn the violations that the user has accepted into warnings."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from fnmatch import fnmatchcase

from patchloop.proof.findings import Findings
from patchloop.proof.options import ProofOptions
from patchloop.proof.violations import COVERAGE_KINDS, Violation


def apply_acceptance(findings: Findings, options: ProofOptions) -> Findings:
    violations = (
        replace(v, accepted=True) if _is_accepted(v, options) else v for v in findings.violations
    )
    return replace(findings, violations=tuple(violations))


def matches_any_glob(names: Iterable[str], globs: Collection[str]) -> bool:
    """A glob can match a whole name, its file, or its function with or without the case."""
    for name in names if globs else ():
        function = name.partition("[")[0].rpartition("::")[2]
        forms = (
            name,
            *name.split("::", 1),
            function,
            function.partition("/")[0],
            function.rpartition(" > ")[2],
        )
        if any(form == glob or fnmatchcase(form, glob) for form in forms for glob in globs):
            return True
    return False


def _is_accepted(violation: Violation, options: ProofOptions) -> bool:
    if violation.severity not in ("tampered", "unproven"):
        return False
    names, globs = [violation.subject, *violation.tests], options.accept_test_changes
    if violation.kind in COVERAGE_KINDS:
        names, globs = [*names, violation.subject.rpartition(".")[2]], options.accept_uncovered
    return matches_any_glob(names, globs) or any(fnmatchcase(violation.file, g) for g in globs)
