import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from patchloop.languages.validity import find_syntax_problem
from patchloop.workspace.edits import Refused, replace_once
from patchloop.workspace.text import decode_for_editing, encode_edited_text, split_lines

PYTHON = "def f(x):\n    if x:\n        return 1\n    return 2\n"
GO = "func f() int {\n\tif x {\n\t\treturn 1\n\t}\n\treturn 2\n}\n"


@pytest.mark.parametrize(
    ("text", "old", "new", "expected"),
    [
        (PYTHON, "return 1", "return 3", PYTHON.replace("1", "3")),
        (
            PYTHON,
            "if x:\r\n        return 1",
            "if x:\r\n        return 3",
            PYTHON.replace("1", "3"),
        ),
        (PYTHON, "if x:\n    return 1", "if x:\n    return 3", PYTHON.replace("1", "3")),
        (PYTHON, "  if x:  \n\n    return  1", "  if x:  \n    return 3", PYTHON.replace("1", "3")),
        (PYTHON, "3\t        return 1", "3\t        return 3", PYTHON.replace("1", "3")),
        (PYTHON, "return 2", "y = 2\nreturn y", PYTHON.replace("return 2", "y = 2\n    return y")),
        (
            PYTHON,
            "return 2",
            "y = 2\n    return y",
            PYTHON.replace("return 2", "y = 2\n    return y"),
        ),
        (PYTHON, "return 1", "return 1\n    x += 1", PYTHON.replace("1\n", "1\n    x += 1\n")),
        (
            PYTHON,
            "return 2",
            "return 2\n\n\ndef g():\n    pass",
            PYTHON + "\n\ndef g():\n    pass\n",
        ),
        (PYTHON, "if x:\n  return 1\n", "", "def f(x):\n    return 2\n"),
        (
            GO,
            "    if x {\n        return 1\n    }",
            "    if x {\n        if y {\n            return 0\n        }\n    }",
            GO.replace("\t\treturn 1", "\t\tif y {\n\t\t\treturn 0\n\t\t}"),
        ),
    ],
)
def test_whitespace_differences_are_tolerated(text, old, new, expected):
    name = "a.go" if text == GO else "a.py"
    assert (
        replace_once(text, old, new, lambda source: not find_syntax_problem(name, source))
        == expected
    )


@pytest.mark.parametrize("old", ["return nil", "  return   nil"])
def test_ambiguous_match_reports_every_line(old):
    text = "func a() {\n\treturn nil\n}\nfunc b() {\n\treturn nil\n}\n"
    with pytest.raises(Refused, match="lines 2, 5"):
        replace_once(text, old, "return err")


def test_missing_match_reports_closest_passage():
    with pytest.raises(Refused, match=r"from line 2:\n    if x:"):
        replace_once(PYTHON, "if xs:", "if not x:")


LINE = st.binary(max_size=6).map(lambda data: data.replace(b"\n", b"").replace(b"\r", b""))
FILE = st.builds(
    lambda bom, lines, last: bom + b"".join(line + end for line, end in lines) + last,
    st.sampled_from([b"", b"\xef\xbb\xbf"]),
    st.lists(st.tuples(LINE, st.sampled_from([b"\n", b"\r\n"])), max_size=8),
    LINE,
)


@given(FILE)
def test_unedited_text_round_trips_to_same_bytes(data):
    assert encode_edited_text(data, decode_for_editing(data)) == data


@given(FILE, st.text("ab \n", max_size=12))
def test_encoded_edit_decodes_to_new_text(data, text):
    assert decode_for_editing(encode_edited_text(data, text)) == text


@given(FILE, st.integers(0, 8))
def test_editing_one_line_preserves_every_other_byte(data, index):
    lines = split_lines(decode_for_editing(data))
    assume(lines)
    index %= len(lines)
    lines[index] = "changed line" + lines[index]
    edited = encode_edited_text(data, "".join(lines))
    assert edited.count(b"changed line") == 1
    assert edited.replace(b"changed line", b"") == data


CODE = st.text("ab \t\n", max_size=30)


@given(CODE, CODE, CODE, CODE)
def test_edit_replaces_unique_match_or_is_refused(before, old, after, new):
    text = before + old + after
    try:
        edited = replace_once(text, old, new)
    except Refused:
        assert not old.strip() or old == new or text.find(old) != text.rfind(old)
    else:
        assert edited == before + new + after


@given(CODE, st.lists(st.sampled_from(["x", "y z", "w"]), min_size=1, max_size=3), CODE, CODE)
def test_whitespace_tolerant_match_changes_no_other_line(before, lines, after, new):
    text = before + "".join(f"\n\t{line}" for line in lines) + f"\n{after}"
    edited = replace_once(text, "".join(f"  {line} \n" for line in lines), new)
    assert edited.startswith(f"{before}\n")
    assert edited.endswith(after)
    assert edited.split() == [*before.split(), *new.split(), *after.split()]
