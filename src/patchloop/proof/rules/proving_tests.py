"""A test that fails on the old source and passes on the new, three times out of three."""

from patchloop.proof.evidence import Evidence
from patchloop.proof.findings import Findings, merge_findings
from patchloop.proof.queries.edited_tests import index_new_tests
from patchloop.proof.queries.proof_candidates import find_proving_tests
from patchloop.proof.results import NotRun
from patchloop.proof.violations import Violation


def evaluate_evidence(evidence: Evidence) -> Findings:
    findings = find_proving_tests(evidence)
    proving = {each.test for each in findings.proving_tests}
    changes, warnings, not_run = evidence.patch.tests, [], []
    for trace in changes.new_traces:
        if trace.kind != "test" or not changes.list_added_assertions(trace):
            continue
        tests = [
            t for suite in evidence.main_suites for t in index_new_tests(suite).find_tests(trace)
        ]
        if not tests:
            not_run.append(NotRun(name=trace.display_name, reason="no test runner reported it"))
        elif not proving.isdisjoint(tests) and all(
            a.condition.relation == "completes" for a in trace.assertions
        ):
            line = trace.site.line if trace.site else 0
            warnings.append(
                Violation(
                    kind="no_assertion", subject=trace.display_name, file=trace.path, line=line
                )
            )
    return merge_findings([findings, Findings(violations=tuple(warnings), not_run=tuple(not_run))])
