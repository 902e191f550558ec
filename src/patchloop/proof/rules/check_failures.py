"""A project check that passes on the base and fails with the patch."""

import re
from collections import Counter

from patchloop.proof.evidence import Evidence
from patchloop.proof.findings import Findings, merge_findings
from patchloop.proof.messages import NotRunReason, explain_not_run
from patchloop.proof.patch.change import BASE
from patchloop.proof.project_checks.model import MISSING_PROGRAM_EXIT_CODE, Check, CheckRun
from patchloop.proof.results import CheckResult, CheckStatus
from patchloop.proof.violations import Violation
from patchloop.workspace.process import truncate_middle

_MAX_OUTPUT_BYTES = 4000
_DIAGNOSTIC = re.compile(r"(?m)^(?:vet: )?(\S[^:\n]*):(\d{1,9})(?::\d+)?: (.*)")
_LOCATION = re.compile(r"(?m)(?:^|\s)([\w./@-]+\.\w+)[:(](\d{1,9})")
# Launchers exit with another code than 127 when the program is missing.
_MISSING_PROGRAM = re.compile(
    r"python[\d.]*: No module named|Failed to spawn|npm (error|ERR!) code ENOTCACHED"
    r"|error: no such (sub)?command|is not installed for the toolchain"
)


def evaluate_evidence(evidence: Evidence) -> Findings:
    parts = []
    for check in evidence.checks:
        parts.append(_evaluate_check(evidence, check))
        if evidence.is_quick and any(v.severity == "broken" for v in parts[-1].violations):
            break
    return merge_findings(parts)


def _evaluate_check(evidence: Evidence, check: Check) -> Findings:
    if check.skip_reason:
        return _report_status(check, "not_run", explain_not_run(check.skip_reason))
    patched_side = evidence.patch.change.patched
    patched = evidence.get_check_run(check, patched_side)
    warnings: tuple[Violation, ...] = ()
    if patched.exit_code and check.replacement and not check.replacement.skip_reason:
        patched = evidence.get_check_run(check.replacement, patched_side)
        warning = Violation(
            kind="edit_undecided", subject=check.name, old=check.name, new=check.replacement.name
        )
        warnings = (warning,)
    return merge_findings([_compare_runs(evidence, check, patched), Findings(violations=warnings)])


def _compare_runs(evidence: Evidence, check: Check, patched: CheckRun) -> Findings:
    shown, output = patched.request.check, patched.output
    if not patched.exit_code:
        return _report_status(shown, "passed")
    base = evidence.get_check_run(check, BASE)
    # A check that passes on the base has failed if the patch makes it hang or removes its program.
    if base.exit_code and (reason := _find_abort_reason(patched)):
        return _report_status(shown, "not_run", f"{explain_not_run(reason)}\n{output}")
    if _find_abort_reason(base):
        return _report_status(shown, "not_run", f"{explain_not_run('no_base_result')}\n{output}")
    if base.exit_code:
        if _MISSING_PROGRAM.search(output):
            return _report_status(shown, "not_run", f"{explain_not_run('missing')}\n{output}")
        if not (check.compares_diagnostics and (added := _list_new_diagnostics(base, patched))):
            return _report_status(shown, "already_failing", output)
        output = "\n".join(added)
    file, line = _find_location(evidence, check, output)
    violation = Violation(
        kind="syntax_error" if check.parsed_file else "check_failure",
        subject=check.parsed_file or shown.name,
        file=file,
        line=line,
        output=truncate_middle(output, _MAX_OUTPUT_BYTES),
    )
    return merge_findings(
        [_report_status(shown, "failed", output), Findings(violations=(violation,))]
    )


def _report_status(check: Check, status: CheckStatus, output: str = "") -> Findings:
    output = truncate_middle(output.strip(), _MAX_OUTPUT_BYTES)
    return Findings(checks=(CheckResult(name=check.name, status=status, output=output),))


def _find_abort_reason(run: CheckRun) -> NotRunReason | None:
    if run.timed_out:
        return "timeout"
    return "missing" if run.exit_code == MISSING_PROGRAM_EXIT_CODE else None


def _list_new_diagnostics(base: CheckRun, patched: CheckRun) -> list[str]:
    """Compare by message alone, so that an old diagnostic can move to another line or file."""

    def identify_diagnostic(match: re.Match[str]) -> str:
        return re.sub(r"\S+\.\w+:\d+|\d+", "", match[3])

    remaining = Counter(map(identify_diagnostic, _DIAGNOSTIC.finditer(base.output)))
    added = []
    for match in _DIAGNOSTIC.finditer(patched.output):
        remaining[key := identify_diagnostic(match)] -= 1
        if remaining[key] < 0:
            added.append(match[0])
    return added


def _find_location(evidence: Evidence, check: Check, output: str) -> tuple[str, int]:
    """Return the first position in a changed file that `output` names."""
    for name, line in _LOCATION.findall(output):
        for path in (check.suite.from_top(name), name):
            if evidence.patch.change.new.get(path):
                return path, int(line)
    return check.parsed_file, 0
