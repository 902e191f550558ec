"""The dashboard's diffs, highlighting, conversations and plots, without a server."""

import math
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from patchloop.runs import DailyTotals
from patchloop.web.dashboard.conversations import build_conversation
from patchloop.web.dashboard.diffs import MAX_FILES, MAX_LINES, parse_patch
from patchloop.web.dashboard.highlighting import highlight_lines
from patchloop.web.dashboard.trends import Trends
from tests.support.repos import commit_files, make_repo, run_git


def join_tokens(tokens):
    return "".join(text for _, text in tokens)


def parse_git_diff(directory, old_files, new_files):
    repo = make_repo(directory, old_files)
    commit_files(repo, new_files)
    patch = run_git(repo, "diff-tree", "-r", "-p", "-M", "--binary", "HEAD~", "HEAD") + "\n"
    return parse_patch(patch.encode(errors="surrogateescape"))


def test_diff_reports_the_path_labels_and_counts_of_each_file(tmp_path):
    renamed_content = "many\nlines\nthat\nstay\n"
    diff = parse_git_diff(
        tmp_path,
        {"a/old name.txt": renamed_content, "gone.sql": "-- note\n", "x b/y": b"\xff\n\f\n"},
        {
            "a/old name.txt": None,
            "a/new näme.txt": renamed_content,
            "gone.sql": None,
            "x b/y": b"\xfe\n\f\n",
            'é b/"q".patch': "diff --git a/x b/x\n@@ -1 +1 @@\n++ y\n",
            "logo.png": b"\0\1\2",
        },
    )
    summaries = {
        file.path: (file.labels, file.added_count, file.removed_count) for file in diff.files
    }
    assert summaries == {
        "a/new näme.txt": (["was a/old name.txt"], 0, 0),
        "gone.sql": (["deleted"], 0, 1),
        "logo.png": (["new", "binary"], 0, 0),
        "x b/y": ([], 1, 1),
        'é b/"q".patch': (["new"], 3, 0),
    }


def test_diff_handles_crlf_and_a_missing_final_newline(tmp_path):
    old_files, new_files = {"a.py": b"a = 1\r\nb = 2\r\n"}, {"a.py": b"a = 1\r\nb = 3"}
    [file] = parse_git_diff(tmp_path, old_files, new_files).files
    assert (file.added_count, file.removed_count, file.omitted_line_count) == (1, 1, 0)
    assert [(*line[:3], join_tokens(line.tokens)) for line in file.lines] == [
        ("meta", None, None, "@@ -1,2 +1,2 @@"),
        ("context", 1, 1, "a = 1"),
        ("removed", 2, None, "b = 2"),
        ("added", None, 2, "b = 3"),
        ("meta", None, None, "\\ No newline at end of file"),
    ]


def test_diff_line_numbers_match_the_files(tmp_path):
    old = [f"value_{number} = {number}" for number in range(60)]
    new = [*old[:5], "extra = 1", "more = 2", *old[5:30], *old[33:50], "last = 0", *old[51:]]
    [file] = parse_git_diff(tmp_path, {"a.py": "\n".join(old)}, {"a.py": "\n".join(new)}).files
    assert (file.added_count, file.removed_count) == (3, 4)
    source_lines = [line for line in file.lines if line.kind != "meta"]
    assert len(source_lines) == 3 + 4 + 3 * 6  # three hunks with six lines of context each
    for line in source_lines:
        assert line.kind == "added" or join_tokens(line.tokens) == old[line.old_number - 1]
        assert line.kind == "removed" or join_tokens(line.tokens) == new[line.new_number - 1]


def test_large_diff_is_counted_in_full_and_truncated():
    header = b"diff --git a/%d b/%d\n@@ -0,0 +1,2000 @@\n"
    diff = parse_patch(b"".join(header % (index, index) + b"+x\n" * 2000 for index in range(400)))
    assert (diff.file_count, diff.added_count, len(diff.files)) == (400, 800_000, MAX_FILES)
    assert sum(len(file.lines) for file in diff.files) == MAX_LINES
    assert {len(file.lines) + file.omitted_line_count for file in diff.files} == {2001}


def test_malformed_hunk_is_labelled_and_other_files_are_shown():
    diff = parse_patch(
        b"diff --git a/a b/a\n@@ -1,5 +1,5 @@\n-x\ndiff --git a/b b/b\n@@ -0,0 +1 @@\n+y\n"
    )
    malformed_file, valid_file = diff.files
    assert (malformed_file.labels, malformed_file.omitted_line_count) == (["malformed diff"], 2)
    assert join_tokens(valid_file.lines[1].tokens) == "y"


@settings(max_examples=60)
@given(
    st.sampled_from(["a.py", "a.go", "a.ts", "a.rs", "a.md", "a.html", "Makefile", "a.unknown"]),
    st.lists(st.text("ab \t\r\"'`#/*<>{}\\é\ufeff\u2028", max_size=12), max_size=8),
)
def test_highlighting_preserves_the_text(path, lines):
    assert [join_tokens(tokens) for tokens in highlight_lines(path, lines, math.inf)] == lines


@pytest.mark.parametrize(
    "docstring_lines",
    [['    The end of it."""'], ["    The end", '    """'], ["def f():", '    """All of it."""']],
)
def test_code_after_a_docstring_is_highlighted_as_code(docstring_lines):
    token_lines = highlight_lines("a.py", [*docstring_lines, "    return 1"], math.inf)
    assert ("keyword", "return") in token_lines[-1]


def test_highlighting_is_skipped_after_the_deadline():
    assert highlight_lines("a.py", ["return 1"], deadline=-1) == [[("", "return 1")]]


@pytest.fixture
def transcript():
    calls = [{"name": name, "arguments": {}} for name in ("answer", "read", "read")]
    results = [("read", "first"), ("read", "second"), ("answer", "x" * 50_000 + "end")]
    return [
        {"role": "assistant", "text": "", "tool_calls": calls},
        *({"role": "tool", "tool": tool, "text": text} for tool, text in results),
    ]


def test_each_tool_call_is_paired_with_its_result(transcript):
    _, *reads = build_conversation("coder", transcript, max_chars=10**6).messages
    assert [read.text for read in reads] == ["first", "second"]


def test_long_message_is_truncated_in_the_middle(transcript):
    answer = build_conversation("coder", transcript, max_chars=10**6).messages[0]
    assert answer.text.endswith("end")
    assert "30,003 characters omitted" in answer.text


def test_messages_after_max_chars_are_omitted(transcript):
    assert build_conversation("coder", transcript, max_chars=5).omitted_count == 2


@given(st.floats(0, 1e7))
def test_spend_axis_fits_the_highest_bar(cost_usd):
    axis_max = Trends([DailyTotals(date.min, {}, cost_usd)]).spend_axis_max
    assert cost_usd <= axis_max <= max(2.1 * cost_usd, 0.02)
