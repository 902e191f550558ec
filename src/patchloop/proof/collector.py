"""Make the runs that the rules ask for, until every rule has its evidence."""

from collections.abc import Awaitable, Callable, Sequence

from patchloop.proof.acceptance import apply_acceptance
from patchloop.proof.evidence import Evidence, MissingRunError, RunRequest, TestRun
from patchloop.proof.findings import Findings, merge_findings
from patchloop.proof.project_checks.model import CheckRequest, CheckRun
from patchloop.proof.rules import RULES, Rule

type RunExecutor = Callable[[RunRequest | CheckRequest], Awaitable[TestRun | CheckRun]]


async def collect_evidence(
    evidence: Evidence, execute_run: RunExecutor, rules: Sequence[Rule] = RULES
) -> tuple[Evidence, Findings]:
    """Return the evidence, and what the rules conclude from exactly that evidence."""
    while True:
        initial, findings = evidence, Findings()
        for rule in rules:
            if rule.is_needed(evidence, findings):
                evidence, more = await _evaluate_rule(rule, evidence, execute_run)
                findings = merge_findings([findings, apply_acceptance(more, evidence.options)])
        # A later run can show that an earlier conclusion rested on flakiness or test order.
        if evidence is initial:
            return evidence, findings


async def _evaluate_rule(
    rule: Rule, evidence: Evidence, execute_run: RunExecutor
) -> tuple[Evidence, Findings]:
    while True:
        try:
            return evidence, rule.evaluate(evidence)
        except MissingRunError as missing:
            evidence = evidence.add_run(await execute_run(missing.request))
