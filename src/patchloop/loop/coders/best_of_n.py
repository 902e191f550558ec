"""Write several candidate patches, and keep the one with the best proof."""

from dataclasses import dataclass
from itertools import cycle, permutations

from patchloop.events import Emit, Notice, StageStarted
from patchloop.languages.kinds import classify_file
from patchloop.loop.artifacts import SaveArtifact
from patchloop.loop.coders.pool import CoderPool
from patchloop.loop.coders.protocol import Coder, CodingRequest, CodingResult
from patchloop.loop.prompting import PromptRenderer
from patchloop.loop.proving import JournaledProver, is_proven, rank_verdict
from patchloop.proof.results import Proof
from patchloop.text import decode_text
from patchloop.workspace.tree import WorkTree

# Added to the prompts, because identical prompts mostly yield identical patches.
_APPROACHES = (
    "",
    "Reproduce the fault with a test first, and doubt the plan.",
    "Look at the callers too: the cause may lie elsewhere than where it shows.",
    "Think of the edge cases that the issue does not mention.",
)


@dataclass
class PatchCandidate:
    patch: bytes
    summary: str
    proof: Proof
    cross_pass_count: int = 0  # how many other candidates' tests prove this one's source

    @property
    def line_count(self) -> int:
        return self.patch.count(b"\n+") + self.patch.count(b"\n-")


@dataclass(frozen=True)
class BestOfNCoder:
    """Handles the first round if `candidate_count` is above 1."""

    fallback: Coder
    pool: CoderPool
    prompts: PromptRenderer
    prover: JournaledProver
    candidate_count: int
    emit: Emit
    save_artifact: SaveArtifact

    async def write_patch(self, request: CodingRequest, tree: WorkTree) -> CodingResult:
        if not request.is_first_round or self.candidate_count == 1:
            return await self.fallback.write_patch(request, tree)
        initial_patch = await tree.create_patch()
        summaries_by_patch = await self._write_candidates(tree, initial_patch)
        self.emit(StageStarted("prove", f"{len(summaries_by_patch)} candidates"))
        candidates = [
            PatchCandidate(patch, summary, await self.prover.prove_patch(patch, quick=True))
            for patch, summary in summaries_by_patch.items()
        ]
        proven = [candidate for candidate in candidates if is_proven(candidate.proof)]
        await self._cross_test_candidates(proven, tree)
        best = max(candidates, key=lambda candidate: _rank_candidate(candidate, initial_patch))
        self.save_artifact("candidates.json", _build_report(candidates, best))
        self.emit(Notice(f"{len(proven)} of {len(candidates)} distinct candidates are proven."))
        await tree.reset_to_patch(best.patch)
        return CodingResult(best.summary)

    async def _write_candidates(self, tree: WorkTree, initial_patch: bytes) -> dict[bytes, str]:
        """Return each distinct patch with its summary."""
        self.emit(StageStarted("code", f"{self.candidate_count} candidates"))
        diff = decode_text(initial_patch)
        prompts_by_name = {
            f"candidate-{number}": self.prompts.render_prompt("code", diff=diff, approach=approach)
            for number, approach in zip(range(1, self.candidate_count + 1), cycle(_APPROACHES))
        }
        outputs = await self.pool.run_parallel_coders(tree, initial_patch, prompts_by_name)
        # A duplicate keeps its first summary and its last position. Stored journals hold the
        # proofs in this order.
        return dict(reversed(dict(reversed(outputs)).items()))

    async def _cross_test_candidates(
        self, candidates: list[PatchCandidate], tree: WorkTree
    ) -> None:
        """Prove each candidate's source with the tests of each other candidate."""
        for candidate, other in permutations(candidates, 2):
            source_patch = await _filter_patch(tree, candidate.patch, keep_tests=False)
            test_patch = await _filter_patch(tree, other.patch, keep_tests=True)
            if is_proven(await self.prover.prove_patch(source_patch + test_patch, quick=True)):
                candidate.cross_pass_count += 1


def _rank_candidate(candidate: PatchCandidate, initial_patch: bytes) -> tuple[bool, int, int, int]:
    """Return a sort key that is higher for a better candidate."""
    has_changes = candidate.patch != initial_patch
    verdict_rank = rank_verdict(candidate.proof)
    return has_changes, verdict_rank, candidate.cross_pass_count, -candidate.line_count


def _build_report(
    candidates: list[PatchCandidate], best: PatchCandidate
) -> list[dict[str, object]]:
    return [
        {
            "verdict": candidate.proof.verdict,
            "passed_others": candidate.cross_pass_count,
            "lines": candidate.line_count,
            "chosen": candidate is best,
        }
        for candidate in candidates
    ]


async def _filter_patch(tree: WorkTree, patch: bytes, *, keep_tests: bool) -> bytes:
    """Return the part of `patch` that changes test files, or the part that changes other files."""
    tree_id = await tree.write_patched_tree(patch)
    changed_paths = await tree.list_changed_paths(tree_id)
    paths = [path for path in changed_paths if (classify_file(path) == "test") == keep_tests]
    return await tree.diff_tree(tree_id, paths) if paths else b""
