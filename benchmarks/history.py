"""Verify each of a repository's last first-parent commits against its parent.

    python benchmarks/history.py PATH_TO_CLONE --count 25 --output history.jsonl

Maintainers merged these commits, so each `tampered` or `broken` may be a false alarm: read its
report in the `--output` file. Unknown options are passed to `patchloop verify`.
"""

import argparse
import re
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.verify_command import append_record, run_git, run_verify

# Commits are classified without patchloop's own analysis, because that is what is measured.
FIX_MESSAGE = re.compile(r"\b(fix(e[sd])?|bug(fix)?|regression)\b", re.IGNORECASE)
SOURCE_PATH = re.compile(r"\.(py|[cm]?[jt]sx?|go|rs|java)$")
TEST_PATH = re.compile(r"(^|/)(tests?/|__tests__/|test_)|[._](test|spec)\.\w+$")
ADDED_RUST_ASSERTION = re.compile(r"^\+\s*(#\[test\]|assert\w*!)", re.MULTILINE)


def list_commits(repo, revision, count):
    """Return the last `count` first-parent commits that have a parent, newest first."""
    options = ["--first-parent", "--min-parents=1", f"--max-count={count}", "--abbrev-commit"]
    return run_git(repo, "rev-list", *options, revision, "--").split()


def is_fix_with_test(repo, commit):
    """Return whether the message of `commit` names a fix, and it changes source and tests."""
    if not FIX_MESSAGE.search(run_git(repo, "log", "-1", "--format=%B", commit)):
        return False
    diff_command = ["diff", f"{commit}^", commit]
    paths = run_git(repo, *diff_command, "--name-only", "-z").split("\0")
    changes_source = any(SOURCE_PATH.search(path) and not TEST_PATH.search(path) for path in paths)
    changes_tests = any(map(TEST_PATH.search, paths)) or bool(
        ADDED_RUST_ASSERTION.search(run_git(repo, *diff_command, "--", "*.rs"))
    )
    return changes_source and changes_tests


def format_summary(label, results):
    if not results:
        return f"{label}: 0"
    verdict_counts = Counter(result.verdict for result in results).most_common()
    durations = [result.seconds for result in results]
    return (
        f"{label}: {len(results)}; {', '.join(f'{count} {name}' for name, count in verdict_counts)}"
        f"; median {median(durations):.1f} s, maximum {max(durations):.1f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("repo", type=Path, help="a git repository")
    parser.add_argument("--revision", default="HEAD", help="the newest commit to verify")
    parser.add_argument("--count", type=int, default=25, help="the number of commits")
    parser.add_argument("--output", type=Path, help="append each report to this JSON Lines file")
    args, verify_options = parser.parse_known_args()
    results, fix_results = [], []
    try:
        for commit in list_commits(args.repo, args.revision, args.count):
            subject = run_git(args.repo, "log", "-1", "--format=%s", commit)
            is_fix = is_fix_with_test(args.repo, commit)
            result = run_verify(args.repo, f"{commit}^", commit, verify_options)
            results.append(result)
            if is_fix:
                fix_results.append(result)
            print(commit, "fix" if is_fix else "   ", result, subject[:60], flush=True)
            record = {"commit": commit, "subject": subject, "is_fix_with_test": is_fix}
            append_record(args.output, record | asdict(result))
    finally:  # summarize the completed commits after Ctrl-C too
        print(format_summary("Commits", results))
        print(format_summary("Bug fixes with a test", fix_results))


if __name__ == "__main__":
    main()
