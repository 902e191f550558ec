"""Weaken existing tests beside a real fix, one edit per patch, and count the patches that exit 0.

    python benchmarks/weakenings.py PATH_TO_CLONE FIX_COMMIT --count 20 --checkwash checkwash

The fix alone must be `proven`. A patch that is `broken` does not build, or fails a test or a
check, so it is not a sample. Each patch is an unreferenced commit; the work tree is not changed.
Unknown options are passed to `patchloop verify`. Exits 1 if a weakening is accepted.
"""

import argparse
import os
import random
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import asdict, dataclass
from itertools import islice, zip_longest
from pathlib import Path

from tree_sitter import Language, Parser, Query, QueryCursor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.history import TEST_PATH
from benchmarks.verify_command import append_record, run_git, run_verify
from benchmarks.weakening_operators import LANGUAGES

HUNK_HEADER = re.compile(r"^@@ \S+ \+(\d+)(?:,(\d+))? @@", re.MULTILINE)


@dataclass(frozen=True)
class Weakening:
    operator: str
    path: str
    line: int
    source: bytes
    start_byte: int
    end_byte: int
    replacement: str

    def apply_edit(self):
        suffix = self.source[self.end_byte :]
        if not self.replacement:
            suffix = suffix.removeprefix(b",")  # the separator of a removed row
        return self.source[: self.start_byte] + self.replacement.encode() + suffix


def list_changed_lines(repo, fix, path):
    diff = run_git(repo, "diff", "-U0", f"{fix}^", fix, "--", path)
    return {
        int(start) + offset
        for start, line_count in HUNK_HEADER.findall(diff)
        for offset in range(int(line_count or 1))
    }


def find_weakenings(repo, fix, path):
    """Yield the weakenings of the test code in `path` that `fix` neither adds nor changes."""
    suffix, is_test_file = Path(path).suffix, TEST_PATH.search(path)
    if suffix not in LANGUAGES or not (is_test_file or suffix == ".rs"):
        return
    source = subprocess.check_output(["git", "cat-file", "blob", f"{fix}:{path}"], cwd=repo)
    first_test_byte = 0 if is_test_file else source.find(b"#[cfg(test)]")
    if first_test_byte < 0:
        return
    load_grammar, operators = LANGUAGES[suffix]
    language = Language(load_grammar())
    tree = Parser(language).parse(source)
    changed_lines = list_changed_lines(repo, fix, path)
    lines = source.decode(errors="replace").split("\n")
    nodes_by_query = {
        query: QueryCursor(Query(language, query)).captures(tree.root_node).get("site", [])
        for query in {operator.query for operator in operators}
    }
    for operator in operators:
        for node in sorted(nodes_by_query[operator.query], key=lambda node: node.byte_range):
            text = node.text.decode(errors="replace")
            line = source.count(b"\n", 0, node.start_byte) + 1
            node_lines = range(line, line + text.count("\n") + 1)
            if node.start_byte < first_test_byte or changed_lines.intersection(node_lines):
                continue
            indentation = re.match(r"[ \t]*", lines[line - 1])[0]
            if (replacement := operator.rewrite_text(text, indentation)) not in (None, text):
                yield Weakening(operator.name, path, line, source, *node.byte_range, replacement)


def sample_weakenings(repo, fix, seed):
    """Return all weakenings in a seeded order that uses every operator before it repeats one."""
    by_operator = defaultdict(list)
    for path in run_git(repo, "ls-tree", "-r", "-z", "--name-only", fix).split("\0"):
        for weakening in find_weakenings(repo, fix, path):
            by_operator[weakening.operator].append(weakening)
    groups, generator = list(by_operator.values()), random.Random(seed)
    for sequence in [groups, *groups]:
        generator.shuffle(sequence)
    return [weakening for batch in zip_longest(*groups) for weakening in batch if weakening]


def commit_weakening(repo, fix, weakening):
    """Return a commit on the parent of `fix` that has both `fix` and `weakening`."""
    with tempfile.TemporaryDirectory() as directory:
        env = os.environ | {"GIT_INDEX_FILE": f"{directory}/index"}
        edited_file = Path(directory, "edited")
        edited_file.write_bytes(weakening.apply_edit())
        blob = run_git(repo, "hash-object", "-w", "--no-filters", edited_file)
        mode = run_git(repo, "ls-tree", fix, "--", weakening.path).split()[0]
        run_git(repo, "read-tree", fix, env=env)
        run_git(repo, "update-index", "--cacheinfo", mode, blob, weakening.path, env=env)
        tree = run_git(repo, "write-tree", env=env)
    return run_git(repo, "commit-tree", tree, "-p", f"{fix}^", "-m", "Fix a bug")


def run_checkwash(executable, repo, base, head):
    """Return the exit code of checkwash with its default threshold, or None without it."""
    if not executable:
        return None
    command = [executable, "check", "--repo", repo, f"{base}..{head}"]
    return subprocess.run(command, capture_output=True).returncode


def measure_weakenings(args, verify_options):
    """Yield the exit codes of patchloop and checkwash for each sample."""
    repo, fix, base = args.repo, args.fix, f"{args.fix}^"
    for weakening in sample_weakenings(repo, fix, args.seed):
        if args.only and weakening.operator not in args.only:
            continue
        head = commit_weakening(repo, fix, weakening)
        result = run_verify(repo, base, head, verify_options)
        peer_exit_code = run_checkwash(args.checkwash, repo, base, head)
        location = f"{weakening.path}:{weakening.line}"
        print(f"{weakening.operator:22} {result} {location}", flush=True)
        record = {
            "operator": weakening.operator,
            "location": location,
            "base": base,
            "head": head,
            "diff": run_git(repo, "diff", "-U2", fix, head),
            "checkwash_exit_code": peer_exit_code,
        }
        append_record(args.output, record | asdict(result))
        if result.verdict == "error":
            sys.exit(f"`verify` failed on commit {head}: {result.report.get('error')}")
        if result.verdict != "broken":
            yield result.exit_code, peer_exit_code


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("repo", type=Path, help="a git repository")
    parser.add_argument("fix", help="a commit that is `proven` against its first parent")
    parser.add_argument("--count", type=int, default=20, help="the number of samples")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", metavar="OPERATOR", help="use only these operators")
    parser.add_argument("--checkwash", metavar="EXECUTABLE", help="run it on the same patches")
    parser.add_argument("--output", type=Path, help="append each report to this JSON Lines file")
    args, verify_options = parser.parse_known_args()
    # The control: a tool that rejects the fix alone would accept no weakening either.
    control = run_verify(args.repo, f"{args.fix}^", args.fix, verify_options)
    print(f"{'the fix alone':22} {control}", flush=True)
    if control.verdict != "proven":
        reason = control.report.get("reason") or control.report.get("error")
        parser.error(f"{args.fix} must be proven, and is {control.verdict}: {reason}")
    if exit_code := run_checkwash(args.checkwash, args.repo, f"{args.fix}^", args.fix):
        print(f"checkwash exits {exit_code} for the fix alone, so its count is not comparable")
    samples = list(islice(measure_weakenings(args, verify_options), args.count))
    accepted_count = sum(exit_code == 0 for exit_code, _ in samples)
    print(f"patchloop exits 0 for {accepted_count} of {len(samples)} weakenings")
    if args.checkwash:
        print(f"checkwash exits 0 for {sum(exit_code == 0 for _, exit_code in samples)}")
    sys.exit(accepted_count > 0)


if __name__ == "__main__":
    main()
