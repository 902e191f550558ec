"""Describe a proof to the coder and to the reviewer."""

import re
from dataclasses import replace

from patchloop.proof.report.sections import (
    create_expectation_section,
    create_violation_section,
    list_advisory_sections,
)
from patchloop.proof.report.terminal import format_section
from patchloop.proof.results import Proof

_USER_OPTION = re.compile(r" (--(accept-[a-z-]+|change-type|test-command)|PATCHLOOP_[A-Z_]+)\b")


def format_coder_feedback(proof: Proof) -> str:
    """Return each violation with its location, code, output and remedy."""
    if not proof.violations:
        return proof.details
    violations = tuple(replace(v, remedy=omit_user_advice(v.remedy)) for v in proof.violations)
    return format_section(create_violation_section(replace(proof, violations=violations)))


def format_reviewer_findings(proof: Proof) -> str:
    sections = [
        create_expectation_section(proof),
        create_violation_section(proof),
        *list_advisory_sections(proof),
    ]
    return "\n\n".join(format_section(section) for section in sections if section.items)


def omit_user_advice(text: str) -> str:
    """Remove each sentence that recommends an option, because a coder cannot set one."""
    sentences = re.split(r"(?<=\.) ", text)
    return " ".join(sentence for sentence in sentences if not _USER_OPTION.search(sentence))
