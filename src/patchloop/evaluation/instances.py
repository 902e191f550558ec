"""Tasks with hidden tests in SWE-bench's format, read from a file or mined from git history."""

import re
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from patchloop.errors import PatchloopError
from patchloop.languages.kinds import classify_file
from patchloop.languages.syntax import detect_language
from patchloop.text import decode_text, read_text_file
from patchloop.workspace.git import run_git
from patchloop.workspace.tree import WorkTree

MAX_COMMITS = 2000
MAX_SOURCE_FILES = 5
MAX_PATCH_BYTES = 20_000
_COMMIT_TRAILER = re.compile(r"^[\w-]+-by: .*", re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class EvaluationInstance:
    instance_id: str
    repo: str
    base_commit: str
    problem_statement: str
    patch: str = ""  # the reference fix
    test_patch: str = ""
    FAIL_TO_PASS: list[str] | str = field(default_factory=list)  # SWE-bench stores a JSON string

    def __post_init__(self) -> None:
        if isinstance(self.FAIL_TO_PASS, str):
            test_names = msgspec.json.decode(self.FAIL_TO_PASS or "[]", type=list[str])
            object.__setattr__(self, "FAIL_TO_PASS", test_names)


def read_instances(path: Path) -> list[EvaluationInstance]:
    """Read a file of JSON Lines or one JSON array."""
    text = read_text_file(path)
    if text.lstrip().startswith("["):
        return _decode_json(text, list[EvaluationInstance], str(path))
    return [
        _decode_json(line, EvaluationInstance, f"{path}, line {line_number},")
        for line_number, line in enumerate(text.split("\n"), 1)
        if line.strip()
    ]


def _decode_json[T](text: str, expected_type: type[T], location: str) -> T:
    try:
        return msgspec.json.decode(text, type=expected_type)
    except (msgspec.DecodeError, RecursionError) as error:
        raise PatchloopError(f"{location} is not in SWE-bench's format: {error}.") from error


async def mine_instances(root: Path, repository_name: str) -> AsyncIterator[EvaluationInstance]:
    """Yield small commits that changed both source and tests, newest first.

    The commit message becomes the problem statement.
    """
    options = ("--no-merges", "--min-parents=1", f"-{MAX_COMMITS}", "--no-renames", "--name-only")
    log = await run_git(root, "log", *options, "-z", "--format=%x01%H %P%x02%B%x02", as_user=True)
    for entry in log.split("\x01")[1:]:
        commit_ids, message, path_listing = entry.split("\x02", 2)
        commit, parent = commit_ids.split()
        paths = [path for path in path_listing.lstrip("\0\n").split("\0") if path]
        test_paths = [path for path in paths if classify_file(path) == "test"]
        source_paths = [
            path for path in paths if classify_file(path) == "source" and detect_language(path)
        ]
        if not test_paths or not 1 <= len(source_paths) <= MAX_SOURCE_FILES:
            continue
        tree = WorkTree(root, parent)
        patch = await tree.diff_tree(commit, [path for path in paths if path not in test_paths])
        if len(patch) <= MAX_PATCH_BYTES:
            yield EvaluationInstance(
                instance_id=f"{Path(repository_name).name}-{commit[:10]}",
                repo=repository_name,
                base_commit=parent,
                problem_statement=_COMMIT_TRAILER.sub("", message).strip(),
                patch=decode_text(patch),
                test_patch=decode_text(await tree.diff_tree(commit, test_paths)),
            )
