import pytest

from patchloop import PatchloopError, Task


@pytest.mark.parametrize(
    "text", ["Title\nBody", "\r\n\r\n# Title \r\n\r\nBody\r\n", "Title\n===\nBody"]
)
def test_first_line_is_the_title(text):
    assert Task.from_text(text) == Task("Title", "Body")


def test_empty_issue_is_rejected():
    with pytest.raises(PatchloopError, match="empty"):
        Task.from_text(" \n\n")


@pytest.mark.parametrize(
    ("title", "expected"),
    [
        ("bug: unix_addr check is useless", "bug-unix-addr-check-is-useless"),
        ("Café " + "x" * 34 + " y", "cafe-" + "x" * 34),
        ("???", "issue"),
    ],
)
def test_slug_is_short_lowercase_ascii(title, expected):
    assert Task(title).slug == expected
