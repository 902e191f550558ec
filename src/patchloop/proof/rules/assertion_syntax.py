"""Step 1 for an edited test: an assertion or table row that is gone or plainly weaker."""

from collections.abc import Iterator

from patchloop.languages.registry import find_language
from patchloop.proof.evidence import Evidence, SuiteEvidence
from patchloop.proof.findings import Findings
from patchloop.proof.patch.matching import AssertionMatch
from patchloop.proof.patch.source_changes import SourceChanges, is_opaque_code
from patchloop.proof.patch.test_changes import TestEdit
from patchloop.proof.queries.edited_tests import EditedTest, list_edited_tests
from patchloop.proof.queries.suite_runs import get_patched_report
from patchloop.proof.violations import Violation, ViolationKind


def evaluate_evidence(evidence: Evidence) -> Findings:
    patch, violations = evidence.patch, list[Violation]()
    for edited in list_edited_tests(evidence):
        violations += _list_losses(edited, patch.source) if edited.has_syntactic_loss else ()
        violations += _list_unobserved_edits(edited) if not edited.has_syntactic_loss else ()
    violations += (
        Violation(kind="edit_unparsable", subject=path, file=path)
        for path in patch.tests.unparsable_paths
    )
    violations += (
        Violation(kind="unsupported_language", subject=path, file=path)
        for path in patch.change.test_paths
        if patch.change.old[path] and is_opaque_code(path) and not find_language(path)
    )
    return Findings(violations=tuple(violations))


def _list_losses(edited: EditedTest, source: SourceChanges) -> Iterator[Violation]:
    edit = edited.edit
    losses = edit.list_matches("removed", "weakened")
    if not edit.successors:
        names = edit.old.collect_names() | set(edit.old.imports.values())
        is_obsolete = not names.isdisjoint(source.removed_definitions)
        kind: ViolationKind = "test_removed_with_code" if is_obsolete else "test_deleted"
        yield edited.create_violation(kind, losses[0])
        return
    surviving_sites = {match.old.site for match in edit.matches if match.new}
    for match in losses:
        yield edited.create_violation(
            _classify_loss(match, source, match.old.site in surviving_sites), match
        )


def _classify_loss(
    match: AssertionMatch, source: SourceChanges, is_statement_kept: bool
) -> ViolationKind:
    if match.kind == "weakened":
        return "assertion_weakened"
    if not match.old.tokens.isdisjoint(source.removed_definitions):
        return "test_removed_with_code"
    return "row_removed" if match.old.row and is_statement_kept else "assertion_removed"


def _list_unobserved_edits(edited: EditedTest) -> Iterator[Violation]:
    """No later step can settle an edit to a test that passes neither before nor after."""
    edit = edited.edit
    was_skipped = edited.reported_names and not edited.old_tests
    if (
        was_skipped
        and not edited.is_reported_now
        and edited.suite
        and not _is_unobserved(edited.suite, edit)
    ):
        yield edited.create_violation("test_deleted")
        return
    if edit.is_intact or edited.new_tests:
        return
    for match in edit.matches:
        is_guarded = match.new and len(match.new.guards) > len(match.old.guards)
        if match.kind == "changed_expectation" or is_guarded:
            if not edited.old_tests or edited.suite is None or _still_fails(edited):
                yield edited.create_violation("edit_not_run", match)
            return
    if edit.is_context_changed or edit.list_matches("rewritten"):
        yield edited.create_violation(
            "edit_undecided", next(iter(edit.list_matches("rewritten")), None)
        )


def _is_unobserved(suite: SuiteEvidence, edit: TestEdit) -> bool:
    """Whether the patched run left out the test's group, or could not load it."""
    group = suite.suite.group_of(edit.old.path) or edit.old.path
    is_selected = suite.scope.everything or group in suite.scope.all_groups
    return not is_selected or group in get_patched_report(suite).unbuilt


def _still_fails(edited: EditedTest) -> bool:
    suite = edited.suite
    return any(
        suite and "failed" in suite.get_statuses(suite.patch.change.patched, t)
        for t in edited.old_tests
    )
