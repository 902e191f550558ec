from dataclasses import replace
from typing import get_args

import pytest

from patchloop.loop import Result, Review, Task
from patchloop.loop.judging import build_check_problem, conclude_result, find_problem
from patchloop.loop.prompting import PromptRenderer
from patchloop.loop.proving import rank_verdict
from patchloop.proof.findings import NonProofKind
from patchloop.proof.messages import explain_non_proof
from patchloop.proof.results import Finding, Lint, Proof
from patchloop.proof.violations import SEVERITIES
from tests.support.proofs import ADVISORY_PROOF, create_rejected_proof

PROVEN = Proof(verdict="proven", reason="Proven.")
UNPROVEN = Proof(verdict="unproven", reason="No test.")
DOCS_ONLY = replace(UNPROVEN, needs_no_test=True)  # as earlier releases stored it
PRESERVED = Proof(verdict="preserved", reason="No behaviour changes.")
REFACTOR = replace(PRESERVED, change_type="refactor")
BROKEN = Proof(verdict="broken", reason="A test fails.", details="Traceback")
TAMPERED = Proof(verdict="tampered", reason="A test is gone.")
FAILED_LINT = Lint(findings=(Finding(file="a.py", line=1, message="Unused", command="ruff"),))
LINT_REASON = "The change brings new lint findings: a.py:1: Unused (ruff)"
CHANGES_REQUESTED = Review.of(False, "Rename\nit.")
REVIEW_REASON = "The reviewer did not approve. Rename it."
RESULT = Result(
    task=Task("add() subtracts"),
    status="failed",
    reason="",
    patch=b"diff",
    proof=PROVEN,
    lint=Lint(),
    review=Review.of(True),
)


@pytest.mark.parametrize(
    ("overrides", "require", "kind", "status", "reason"),
    [
        ({}, "proof", None, "approved", "Proven. The reviewer approved."),
        ({"proof": DOCS_ONLY}, "proof", None, "approved", "No test. The reviewer approved."),
        ({"proof": UNPROVEN}, "checks", None, "approved", "No test. The reviewer approved."),
        ({"proof": UNPROVEN}, "proof", "unproven", "unproven", "No test."),
        ({"proof": UNPROVEN, "lint": FAILED_LINT}, "proof", "unproven", "failed", LINT_REASON),
        ({"proof": UNPROVEN, "lint": FAILED_LINT}, "checks", "lint", "failed", LINT_REASON),
        (
            {"proof": UNPROVEN, "review": CHANGES_REQUESTED},
            "proof",
            "unproven",
            "failed",
            REVIEW_REASON,
        ),
        ({"review": CHANGES_REQUESTED}, "proof", None, "failed", REVIEW_REASON),
        ({"lint": FAILED_LINT}, "proof", "lint", "failed", LINT_REASON),
        ({"proof": BROKEN}, "checks", "broken", "failed", "The proof says broken: A test fails."),
        (
            {"proof": TAMPERED},
            "checks",
            "tampered",
            "failed",
            "The proof says tampered: A test is gone.",
        ),
        ({"proof": None}, "proof", "not_tested", "failed", "The tests were not run."),
        ({"patch": b""}, "proof", "no_change", "failed", "No file was changed."),
        ({"patch": b"start"}, "proof", "no_change", "failed", "No file was changed."),
    ],
)
def test_status_follows_from_proof_lint_and_review(overrides, require, kind, status, reason):
    result = replace(RESULT, **overrides)
    problem = find_problem(result, require, start_patch=b"start")
    result = conclude_result(result, problem)
    assert (problem and problem.kind, result.status, result.reason) == (kind, status, reason)


@pytest.mark.parametrize(
    ("proof", "status_with_proof", "status_with_checks"),
    [
        (PRESERVED, "unproven", "approved"),
        (replace(PRESERVED, change_type="feature"), "unproven", "approved"),
        (replace(PRESERVED, needs_no_test=True), "approved", "approved"),
        (REFACTOR, "approved", "approved"),
        (replace(UNPROVEN, change_type="refactor"), "unproven", "approved"),
        (replace(BROKEN, needs_no_test=True), "failed", "failed"),
        (create_rejected_proof("uncovered_function"), "unproven", "approved"),
        (create_rejected_proof("coverage_failure"), "unproven", "approved"),
        (create_rejected_proof("test_removed_with_code"), "unproven", "unproven"),
        (create_rejected_proof("edit_changes_inputs"), "unproven", "unproven"),
        (create_rejected_proof("edit_not_run"), "unproven", "unproven"),
        (create_rejected_proof("old_tests_timeout"), "unproven", "unproven"),
        (
            replace(create_rejected_proof("edit_unparsable"), needs_no_test=True),
            "unproven",
            "unproven",
        ),
    ],
)
def test_require_decides_which_proof_is_sufficient(proof, status_with_proof, status_with_checks):
    result = replace(RESULT, proof=proof)
    statuses = [
        conclude_result(result, find_problem(result, r)).status for r in ("proof", "checks")
    ]
    assert statuses == [status_with_proof, status_with_checks]


def test_preserved_fix_asks_the_coder_for_a_fix_and_tells_the_user_the_option():
    result = replace(RESULT, proof=PRESERVED)
    problem = find_problem(result, "proof")
    assert "Change the code" in problem.message
    assert "--change-type" not in problem.message
    assert "--change-type refactor" in conclude_result(result, problem).reason


def test_untested_fix_ranks_between_a_patch_without_effect_and_a_refactor():
    worst_first = [TAMPERED, BROKEN, PRESERVED, UNPROVEN, REFACTOR, PROVEN]
    assert list(map(rank_verdict, worst_first)) == sorted(set(map(rank_verdict, worst_first)))


def test_coder_gets_each_violation_with_its_code_and_remedy():
    proof = create_rejected_proof("assertion_weakened", old="x == 3", new="x")
    assert (
        "  tests/test_a.py:9: test_sum has a weaker assertion than before.\n"
        "    - x == 3\n    + x\n    Remedy: Restore it.\n"
    ) in find_problem(replace(RESULT, proof=proof), "proof").message


def test_coder_is_not_advised_to_use_the_users_options():
    proofs = [
        create_rejected_proof(k) for k, severity in SEVERITIES.items() if severity != "warning"
    ]
    for reasons in [[], *([(kind, "test_sum")] for kind in get_args(NonProofKind.__value__))]:
        proofs.append(replace(UNPROVEN, reason=explain_non_proof(reasons)))
    for proof in proofs:
        message = find_problem(replace(RESULT, proof=proof), "proof").message
        assert "--" not in message and "PATCHLOOP_" not in message


def test_reviewer_gets_the_findings_that_change_no_verdict():
    prompts = PromptRenderer(task=RESULT.task, guidance="")
    prompt = prompts.render_prompt("review", result=replace(RESULT, proof=ADVISORY_PROOF))
    for expected in ("+ x == 4", "add now ignores an error", "lines 3-4, 7", "calc.py:2: + to -"):
        assert expected in prompt
    assert "<findings>" not in prompts.render_prompt("review", result=RESULT)


def test_proof_details_are_in_the_coders_message():
    problem = find_problem(replace(RESULT, proof=BROKEN), "proof")
    assert problem.message.startswith("The proof says broken: A test fails.\n\nTraceback\n\nFind")


def test_custom_check_fails_the_result_with_its_first_paragraph():
    problem = build_check_problem("The page logs\nan error.\n\nStack trace")
    result = conclude_result(replace(RESULT, proof=DOCS_ONLY), problem)
    assert (result.status, result.reason) == ("failed", "The page logs an error.")
    assert problem.message == "The page logs\nan error.\n\nStack trace"
