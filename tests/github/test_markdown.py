import pytest

from patchloop.github.schemas import GitHubPost


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a <!-- hint --> b", "a  b"),
        ("a <!-- hidden <!-- too --> b", "a  b"),
        ("a\n<!-- hidden\n\nto the end", "a"),
        ("<!-- one\n\ntwo -->\nb", "b"),
        ("a <!-- opens\n\n--> closes", "a <!-- opens\n\n--> closes"),
        ("`<!-- a -->`\n```\n<!-- b\n```", "`<!-- a -->`\n```\n<!-- b\n```"),
        ("lone \ud83d", "lone ?"),
    ],
    ids=ascii,
)
def test_visible_text_matches_the_rendered_page(body, expected):
    assert GitHubPost(body=body).visible_text == expected
