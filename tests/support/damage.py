"""Hypothesis strategies that corrupt a well-formed text."""

import re

from hypothesis import strategies as st

EDGE_CASE_TOKENS = [
    "",
    "\n",
    "\r",
    "\0",
    "null",
    "[]",
    "{}",
    "-1",
    "1e999",
    "..",
    '"',
    "\\ud800",
    "é",
    "9" * 5000,
]


def corrupt_text(text):
    """Replace a few tokens of `text` with other tokens of `text` or with `EDGE_CASE_TOKENS`."""
    tokens = re.findall(r"\w+|\W", text)
    edit = st.tuples(
        st.integers(0, len(tokens)), st.integers(0, 4), st.sampled_from(EDGE_CASE_TOKENS + tokens)
    )

    def apply_edits(edits):
        result = list(tokens)
        for start, count, token in edits:
            result[start : start + count] = [token]
        return "".join(result)

    return st.lists(edit, min_size=1, max_size=4).map(apply_edits)
