"""Derive a result's status from its proof, lint and review. Every function here is pure."""

from dataclasses import dataclass, replace
from typing import Literal

from patchloop.loop.answers import Review
from patchloop.loop.feedback import format_coder_feedback, omit_user_advice
from patchloop.loop.proving import is_proven_or_exempt, is_regression_free
from patchloop.loop.result import Result, Status
from patchloop.proof.results import Lint, Proof

Require = Literal["proof", "checks", "review"]  # not a `type` alias: `get_args` reads it
type ProblemKind = Literal[
    "no_change", "not_tested", "broken", "tampered", "unproven", "lint", "check", "review"
]

_MAX_REASON_CHARS = 400
_MAX_FEEDBACK_CHARS = 300
_NO_CHANGE_REASON = "No file was changed."
_NO_EFFECT_REASON = "No test shows that the patch resolves the task."
_REFACTOR_ADVICE = "If no behaviour should change, pass --change-type refactor."
_FIX_INSTRUCTIONS = {
    "broken": "Find out whether the code or your new test is wrong, going by the issue.",
    "tampered": "Put those tests and checks back as they were, and make the code pass them.",
    "unproven": "Add a test that fails on the old code and passes on the new.",
    "preserved": "A comment or a test that never failed fixes nothing. Change the code that causes "
    "the problem, and add a test that fails on the old code and passes on the new.",
}


@dataclass(frozen=True)
class Problem:
    """Why a patch is not accepted. Logic reads `kind`; the text is for the coder and the user."""

    kind: ProblemKind
    summary: str
    details: tuple[str, ...] = ()  # further paragraphs, which only the coder gets

    @property
    def message(self) -> str:
        return "\n\n".join(filter(None, [self.summary, *self.details]))


def find_problem(result: Result, require: Require, start_patch: bytes = b"") -> Problem | None:
    """Return the first reason for which the proof or the linters reject `result.patch`."""
    if result.patch in (b"", start_patch):
        instruction = "Make the change with your tools; describing it is not enough."
        return Problem("no_change", f"{_NO_CHANGE_REASON} {instruction}")
    return _find_proof_problem(result.proof, require) or _find_lint_problem(result.lint)


def build_check_problem(check_output: str) -> Problem:
    """Wrap the text that the caller's `check` returned. Its first paragraph is the summary."""
    summary, _, details = check_output.partition("\n\n")
    return Problem("check", summary, (details,))


def build_review_problem(review: Review) -> Problem:
    return Problem("review", f"The reviewer asks for changes:\n{review.feedback}")


def conclude_result(result: Result, problem: Problem | None) -> Result:
    """Return `result` with its final status and reason. `problem` is what remains unfixed."""
    status, reason = _decide_status(result, problem)
    return replace(result, status=status, reason=reason)


def _decide_status(result: Result, problem: Problem | None) -> tuple[Status, str]:
    if problem and problem.kind == "no_change":
        return "failed", _NO_CHANGE_REASON
    if problem and problem.kind != "unproven":
        return "failed", _collapse_text(problem.summary, _MAX_REASON_CHARS)
    # The status is `unproven` only if evidence is all that is missing.
    if problem and (lint_problem := _find_lint_problem(result.lint)):
        return _decide_status(result, lint_problem)
    if result.review is None or not result.review.approved:
        feedback = result.review.feedback if result.review else ""
        reason = f"The reviewer did not approve. {_collapse_text(feedback, _MAX_FEEDBACK_CHARS)}"
        return "failed", reason.strip()
    evidence = result.proof.reason if result.proof else "" if result.patch else _NO_CHANGE_REASON
    if problem and result.verdict == "preserved":
        return "unproven", f"{_NO_EFFECT_REASON} {evidence} {_REFACTOR_ADVICE}"
    if problem:
        return "unproven", evidence
    return "approved", f"{evidence} The reviewer approved.".strip()


def _find_proof_problem(proof: Proof | None, require: Require) -> Problem | None:
    if proof is None:
        return Problem("not_tested", "The tests were not run.")
    if is_proven_or_exempt(proof) or (require == "checks" and is_regression_free(proof)):
        return None
    summary = f"The proof says {proof.verdict}: {omit_user_advice(proof.reason)}"
    details = (format_coder_feedback(proof), _select_instruction(proof, require))
    if proof.verdict in ("broken", "tampered"):
        return Problem(proof.verdict, summary, details)
    return Problem("unproven", summary, details)


def _select_instruction(proof: Proof, require: Require) -> str:
    """Return an empty string if the remedies of the violations say all that is needed."""
    if proof.verdict != "unproven":
        return _FIX_INSTRUCTIONS[proof.verdict]
    if require == "checks" or proof.fail_to_pass:
        return ""
    if proof.change_type == "refactor":
        return "Keep the behaviour as it is, and make sure that a test runs each changed function."
    return _FIX_INSTRUCTIONS["unproven"]


def _find_lint_problem(lint: Lint | None) -> Problem | None:
    if lint is None or lint.passed:
        return None
    findings = "\n".join(map(str, lint.findings))
    return Problem("lint", f"The change brings new lint findings:\n{findings}")


def _collapse_text(text: str, max_chars: int) -> str:
    return " ".join(text.split())[:max_chars]
