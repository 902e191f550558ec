import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchloop.context.query import MAX_ISSUE_CHARS, MAX_TERMS, IssueQuery


@pytest.mark.parametrize(
    ("text", "path", "line"),
    [
        ('  File "/srv/app/a.py", line 12, in f', "/srv/app/a.py", 12),
        ("\t/go/pkg/mod/gin@v1.9.1/tree.go:44 +0x1d", "/go/pkg/mod/gin@v1.9.1/tree.go", 44),
        ("    at pay (C:\\app\\cart.js:7:15)", "/app/cart.js", 7),
        ("thread 'main' panicked at src/main.rs:3:5:", "src/main.rs", 3),
        ("\tat shop.Cart.total(Cart.java:31)", "Cart.java", 31),
        ("\x1b[1msrc/main.rs\x1b[0m:3:5", "src/main.rs", 3),
    ],
)
def test_stack_frame_is_parsed(text, path, line):
    [frame] = IssueQuery.from_text(f"Crash\n{text}").frames
    assert (frame.path, frame.line) == (path, line)


def test_issue_template_lines_are_ignored():
    issue = "Slow\n### Environment\n<!-- a hint -->\nnumpy: 1.2.3\n- [x] I searched\nvery lazy"
    assert IssueQuery.from_text(issue).term_weights.keys() == {"slow", "lazi"}


def test_words_expand_to_compound_terms():
    query = IssueQuery.from_text("Querysets delete cookies")
    assert {"_queryset", "_deletecookie"} <= query.title_terms


@pytest.mark.parametrize("unit", ["a", "a.", "a/", "<!--", " ", "a1 ", "\n", "`", "é", "-"])
def test_oversized_issue_is_truncated(unit):
    query = IssueQuery.from_text("Title\n" + unit * 1_000_000)
    assert len(query.text) <= MAX_ISSUE_CHARS + 1
    assert "titl" in query.term_weights


@given(st.text(st.characters(), min_size=1).map("x".__add__))
def test_arbitrary_text_gives_a_valid_query(text):
    query = IssueQuery.from_text(text)
    assert len(query.term_weights) <= 2 * MAX_TERMS
    assert all(weight > 0 for weight in query.term_weights.values())
    assert all(query.words_by_term.values())
