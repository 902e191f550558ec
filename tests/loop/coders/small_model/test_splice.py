import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchloop.loop.coders.small_model.definitions import extract_functions
from patchloop.loop.coders.small_model.splice import splice_fix, splice_test
from patchloop.loop.coders.small_model.suspects import rank_suspects

SOURCES = {
    "shop/cart.py": "class Cart:\n    def add(self, n):\n        pass\n\n"
    "    def total(self):\n        return net(1)\n",
    "shop/tax.py": '"""Tax."""\n\n\ndef net(price):\n    return price\n',
}
GO_SOURCE = (
    'package a\n\nimport "fmt"\n\nfunc (c *Cart) Name() string {\n\treturn fmt.Sprint(c)\n}\n'
)
EXISTING_TESTS = "from shop.cart import Cart\n\n\ndef test_total():\n    assert Cart()\n"
REPLY_FRAGMENTS = [
    *("```\n", "```go\n", "\n", "    ", "\t", "...", "é\r", "(", "}", '"""', "import os\n"),
    *("def net(x):\n", "def test_old(a):\n", "    assert net(1)\n", "    return 1\n", "X = 1\n"),
    *("class Cart:\n", "func (c Cart) Name() string {\n", "shop/tax.py\n"),
    *(*SOURCES.values(), GO_SOURCE),
]
arbitrary_replies = st.lists(st.sampled_from(REPLY_FRAGMENTS), max_size=12).map("".join)


def format_reply(code):
    return f"Here:\n```\n{code}\n```\nThat is all."


def test_method_without_its_class_replaces_only_that_method():
    reply = format_reply("def total(self):\n    return 2\n\ncart = Cart()\nprint(cart)")
    expected = SOURCES["shop/cart.py"].replace("net(1)", "2")
    assert splice_fix(reply, SOURCES) == {"shop/cart.py": expected}


def test_elided_method_is_preserved():
    code = "class Cart:\n    def add(self, n):\n        ...\n    def total(self):\n        return 2"
    expected = SOURCES["shop/cart.py"].replace("net(1)", "2")
    assert splice_fix(format_reply(code), SOURCES) == {"shop/cart.py": expected}


def test_used_helpers_and_imports_are_added():
    code = "import os\ndef net(price):\n    return _up(price)\ndef _up(x):\n    return math.ceil(x)"
    assert splice_fix(format_reply(code), SOURCES)["shop/tax.py"] == (
        '"""Tax."""\n\n\nimport math\n\n\ndef net(price):\n    return _up(price)\n\n\n'
        "def _up(x):\n    return math.ceil(x)\n"
    )


def test_go_code_gets_tabs_and_only_used_imports():
    code = 'func (c *Cart) Name() string {\n    return strings.ToUpper("a")\n}'
    assert splice_fix(format_reply(code), {"a.go": GO_SOURCE})["a.go"] == (
        'package a\n\nimport (\n\t"strings"\n)\n\n'
        'func (c *Cart) Name() string {\n\treturn strings.ToUpper("a")\n}\n'
    )


def test_unclosed_code_block_is_accepted():
    changed_files = splice_fix("```python\ndef net(price):\n    return 2\n", SOURCES)
    expected = SOURCES["shop/tax.py"].replace("return price", "return 2")
    assert changed_files == {"shop/tax.py": expected}


def test_different_quotes_and_comments_are_not_a_change():
    reply = format_reply("def f():\n    # fixed\n    return 'a'  # here")
    assert splice_fix(reply, {"a.py": 'def f():\n    return "a"\n'}) == {}


def test_new_test_with_an_existing_name_is_renamed():
    reply = format_reply("from wrong import net\ndef test_total(cart):\n    assert net(1) == 2")
    new_test = "def test_total_issue():\n    assert net(1) == 2\n"
    assert splice_test(reply, "tests/test_cart.py", EXISTING_TESTS, SOURCES) == [
        f"from shop.tax import net\n{EXISTING_TESTS}\n\n{new_test}"
    ]


def test_copy_of_an_existing_test_is_ignored():
    reply = format_reply(EXISTING_TESTS)
    assert splice_test(reply, "tests/test_cart.py", EXISTING_TESTS, SOURCES) == []


def test_python_test_is_truncated_after_each_one_line_assertion():
    code = "def test_a():\n    assert 1\n    x = 2\n    assert x == [\n        2]\n    assert 3"
    assert splice_test(code, "test_a.py", "", {}) == ["def test_a():\n    assert 1\n", f"{code}\n"]


def test_go_test_is_truncated_after_each_assertion():
    assertion = "\tif true {\n\t\tt.Fatal()\n\t}\n"
    reply = format_reply(f"func TestA(t *testing.T) {{\n{assertion * 2}}}")
    versions = splice_test(reply, "a_test.go", "package a\n", {})
    assert [version.count(assertion) for version in versions] == [1, 2]
    assert all(version.endswith("\t}\n}\n") for version in versions)


@pytest.mark.slow
@given(arbitrary_replies)
def test_no_reply_deletes_a_function(reply):
    sources = SOURCES | {"a.go": GO_SOURCE}
    for path, text in splice_fix(reply, sources).items():
        for name in extract_functions(path, sources[path]):
            assert name.rpartition(".")[2] in text


@pytest.mark.slow
@given(arbitrary_replies)
def test_no_reply_changes_an_existing_test(reply):
    existing_test = "def test_old():\n    assert 1\n"
    versions = splice_test(reply, "test_a.py", existing_test, SOURCES | {"a.go": GO_SOURCE})
    assert all(existing_test in version for version in versions)


def test_helper_ranks_above_its_caller():
    suspects = rank_suspects("The total is wrong", SOURCES)
    assert [suspect.name for suspect in suspects[:2]] == ["net", "Cart.total"]
