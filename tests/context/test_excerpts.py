from hypothesis import given
from hypothesis import strategies as st

from patchloop.context.excerpts import format_code_block, format_repository_map

PATHS = st.lists(st.lists(st.sampled_from("ab"), min_size=1).map("/".join), unique=True)


def test_fence_is_longer_than_backticks_in_the_text():
    assert format_code_block("a.md", "```\nx\n```\n") == "a.md\n````\n```\nx\n```\n````"


@given(paths=PATHS, max_chars=st.integers(-5, 99))
def test_repository_map_respects_max_chars(paths, max_chars):
    assert len(format_repository_map(paths, 4, max_chars)) <= max(max_chars, 0)
