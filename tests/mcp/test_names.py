import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchloop.errors import PatchloopError
from patchloop.mcp.names import ToolNameMapper


@pytest.mark.parametrize(
    ("prefix", "remote_name", "expected"),
    [
        (None, "a.b/c", "a_b_c"),
        (None, "héllo 🙂", "h_llo__"),
        ("ws", "read-file", "ws_read-file"),
        (None, "a" * 64, "a" * 64),
        ("workspace", "a" * 60, f"workspace_{'a' * 45}_fecf02c3"),
    ],
)
def test_remote_name_is_mapped(prefix, remote_name, expected):
    assert ToolNameMapper(prefix).map_name(remote_name) == expected


@pytest.mark.parametrize("prefix", ["", "a.b", "é", "a" * 63])
def test_invalid_prefix_is_rejected(prefix):
    with pytest.raises(PatchloopError, match="prefix"):
        ToolNameMapper(prefix)


@pytest.mark.slow
@given(st.from_regex(r"[a-z_-]{1,62}", fullmatch=True), st.text(min_size=1, max_size=200))
def test_mapped_names_are_valid_and_distinct_after_truncation(prefix, remote_name):
    mapper = ToolNameMapper(prefix)
    first, second = mapper.map_name(remote_name + "1"), mapper.map_name(remote_name + "2")
    assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", first)
    assert first != second
