"""Decide by running tests whether a patch does what it claims. No model is involved."""

from patchloop.proof.options import ProofOptions
from patchloop.proof.prover import Prover
from patchloop.proof.results import CommandRun, Finding, Lint, Proof, Verdict
from patchloop.proof.standalone import verify

__all__ = ["CommandRun", "Finding", "Lint", "Proof", "ProofOptions", "Prover", "Verdict", "verify"]
