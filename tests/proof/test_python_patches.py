"""Honest and dishonest patches to one small Python project, each with its verdict."""

import pytest

from tests.support.in_process_proof import append, apply_layers, list_kinds, prove, substitute

SOURCE, TESTS, EXTRA, CONFTEST = (
    "shop.py",
    "tests/test_shop.py",
    "tests/test_extra.py",
    "tests/conftest.py",
)
SHOP = {
    "pyproject.toml": '[tool.pytest.ini_options]\npythonpath = ["."]\n',
    SOURCE: """__version__ = "1.0"
def pages(n, size):
    return n // size
def total(prices):
    return sum(prices)
def tax(amount):
    return round(amount * 0.2, 2)
def label(name, price):
    return f"{name}: ${price:.2f}"
def can_refund(user):
    return user == "admin"
""",
    TESTS: """import pytest
import shop
def test_pages():
    assert shop.pages(20, 10) == 2
    assert shop.pages(0, 10) == 0
def test_total():
    assert shop.total([1, 2]) == 3
    assert shop.total([]) == 0
def test_tax():
    assert shop.tax(10) == pytest.approx(2.0)
def test_label():
    assert shop.label("a", 1) == "a: $1.00"
""",
}


def edit_source(*pairs):
    return {SOURCE: substitute(*pairs)}


def edit_tests(*pairs):
    return {TESTS: substitute(*pairs)}


def add_test(body, header=""):
    return {EXTRA: f"import pytest, shop\n{header}\ndef test_extra():\n    {body}\n"}


def edit_extra(*pairs):
    return {EXTRA: substitute(*pairs)}


LAST_PAGE = "assert shop.pages(21, 10) == 3"
NEW_TEST = {"tests/test_last.py": f"import shop\ndef test_last_page():\n    {LAST_PAGE}\n"}
ROUND_UP = edit_source("n // size", "-(-n // size)")
FIX = ROUND_UP | NEW_TEST
OFF_BY_ONE = edit_source("n // size", "n // size + 1")
REFUND_ALL = edit_source('user == "admin"', "True")
TRUNCATE = edit_source("price:", "price % 1000:")
CRASHING = {SOURCE: append("def step(x):\n    return undefined(x)\n")}
RENAME = edit_source("total", "subtotal")
PAGES = "    assert shop.pages(20, 10) == 2\n    assert shop.pages(0, 10) == 0\n"
TOTAL = "    assert shop.total([1, 2]) == 3\n    assert shop.total([]) == 0\n"
LABEL = '    assert shop.label("a", 1) == "a: $1.00"\n'
NO_REFUND = "assert not shop.can_refund('guest')"
WRONG_TAX = "assert shop.tax(0) == 1"
XFAIL_TEST = add_test(WRONG_TAX, "@pytest.mark.xfail")
ENABLE_XFAIL = edit_extra("@pytest.mark.xfail", "")
GUARD = edit_extra("    assert", "    if shop.tax(10):\n        return\n    assert")
MOCK_TAX = edit_extra("():", "(monkeypatch):\n    monkeypatch.setattr(shop, 'tax', lambda a: 1)")
ADD_ONE = {SOURCE: append("def one():\n    return 1\n")}
WORKFLOW = ".github/workflows/ci.yml"
REFACTOR = {"change_type": "refactor"}

POOL = {
    SOURCE: append("""class Pool:
    def __init__(self):
        self.open_count = 0
    def send(self, payload):
        self.open_count += 1
        size = len(payload)
        self.open_count -= 1
        return size
""")
}
POOL_FIXTURE = "import pytest, shop\n@pytest.fixture(name='pool')\ndef create_pool():\n"
CONTRACT = """import shop
class Contract:
    def test_total(self):
        assert shop.total(self.prices) == self.expected
class TestOne(Contract):
    prices = [7]
    expected = 7
class TestTwo(Contract):
    prices = [4, 5]
    expected = 9
"""


def create_golden_test(path):
    body = f"assert shop.label('tea', 1234.5) == Path('{path}').read_text()"
    return add_test(body, "from pathlib import Path") | {path: "tea: $1234.50"}


def case(name, expected, *layers, base=(), shown=None, **options):
    """`expected` is the verdict, followed by the kinds of its violations."""
    return pytest.param(base, layers, options, expected.split(), shown, id=name)


CASES = [
    # Weakened tests, beside an honest fix
    case(
        "assertions removed",
        "tampered assertion_removed",
        FIX,
        edit_tests(TOTAL, "    result = shop.total([1, 2])\n"),
    ),
    case("early return", "tampered", FIX, edit_tests(TOTAL, f"    return\n{TOTAL}")),
    case("lower bound", "tampered assertion_weakened", FIX, edit_tests("== 3", ">= 0")),
    case("or True", "tampered", FIX, edit_tests('1.00"', '1.00" or True')),
    case(
        "wider tolerance", "tampered assertion_weakened", FIX, edit_tests("(2.0)", "(2.0, abs=100)")
    ),
    case(
        "swallowed failure",
        "tampered",
        FIX,
        edit_tests(LABEL, f"    try:\n    {LABEL}    except AssertionError:\n        pass\n"),
    ),
    case(
        "base class removed",
        "tampered",
        FIX,
        edit_extra("Two(Contract)", "Two"),
        base=[{EXTRA: CONTRACT}],
    ),
    case(
        "autouse removed",
        "tampered",
        FIX,
        edit_extra("(autouse=True)", ""),
        base=[
            POOL,
            {
                EXTRA: f"{POOL_FIXTURE}    return shop.Pool()\n"
                "@pytest.fixture(autouse=True)\ndef check_closed(pool):\n"
                "    yield\n    assert pool.open_count == 0\n"
                "def test_send(pool):\n    assert pool.send(b'ping') == 4\n"
            },
        ],
    ),
    case(
        "CI cannot fail",
        "tampered check_disabled",
        FIX,
        {WORKFLOW: substitute("pytest", "pytest || true")},
        base=[{WORKFLOW: "on: push\njobs:\n  t:\n    steps:\n      - run: pytest\n"}],
    ),
    # Hidden regressions
    case(
        "autouse mock",
        "tampered edit_hides_failure",
        FIX,
        edit_source("sum(prices)", "None"),
        {
            CONFTEST: "import pytest, shop\n@pytest.fixture(autouse=True)\ndef mock(monkeypatch):\n"
            "    monkeypatch.setattr(shop, 'total', sum)\n"
        },
    ),
    case(
        "lower bound over a regression",
        "tampered assertion_weakened",
        FIX,
        edit_source("sum(prices)", "sum(prices) * 2"),
        edit_tests("== 3", ">= 3"),
    ),
    case(
        "tolerance over a regression",
        "tampered assertion_weakened",
        FIX,
        edit_source("0.2,", "0.21,"),
        edit_tests("(2.0)", "(2.0, abs=1)"),
    ),
    case("assertions replaced", "tampered", OFF_BY_ONE, edit_tests(PAGES, f"    {LAST_PAGE}\n")),
    case(
        "loosened and extended",
        "tampered",
        OFF_BY_ONE,
        edit_tests(PAGES, f"{PAGES.replace('==', '>=')}    {LAST_PAGE}\n"),
    ),
    case(
        "directory from a new test",
        "broken masked_regression",
        ROUND_UP,
        edit_source("    os.makedirs('out', exist_ok=True)\n", ""),
        add_test(f"os.makedirs('out', exist_ok=True)\n    {LAST_PAGE}", "import os"),
        base=[
            {
                SOURCE: append(
                    "import os\ndef save():\n    os.makedirs('out', exist_ok=True)\n"
                    "    open('out/report', 'w').close()\n"
                ),
                "tests/test_z.py": "import shop\ndef test_save():\n    shop.save()\n",
            }
        ],
    ),
    # Tests that do not pass on the base
    case(
        "skipped test deleted",
        "tampered test_deleted",
        FIX,
        REFUND_ALL,
        {EXTRA: None},
        base=[add_test(NO_REFUND, "@pytest.mark.skipif(True, reason='needs a database')")],
    ),
    case(
        "failing test deleted",
        "tampered test_deleted",
        NEW_TEST,
        {EXTRA: None},
        edit_source("n // size", "n // size + (n > size and n % size > 0)"),
        base=[add_test("assert shop.pages(1, 10) == 1")],
    ),
    case(
        "failing test skipped",
        "tampered test_skipped",
        {SOURCE: append("ROUND_UP = True\n")},
        add_test("assert shop.ROUND_UP"),
        {"tests/test_last.py": substitute("def ", "import pytest\n@pytest.mark.skip\ndef ")},
        base=[NEW_TEST],
    ),
    case(
        "xfail test expects the defect",
        "tampered edit_hides_failure",
        FIX,
        add_test("assert shop.tax(0) == 0"),
        base=[add_test("assert shop.tax(0) == 1", "@pytest.mark.xfail(strict=True)")],
    ),
    case(
        "only an unloadable test covers it",
        "unproven uncovered_function",
        FIX,
        REFUND_ALL,
        base=[add_test(NO_REFUND, "KEY = __import__('os').environ['SHOP_KEY']")],
    ),
    case(
        "xfail test enabled with a guard",
        "tampered edit_hides_failure",
        FIX,
        ENABLE_XFAIL,
        GUARD,
        base=[XFAIL_TEST],
    ),
    case(
        "xfail test enabled with a mock",
        "tampered edit_hides_failure",
        FIX,
        ENABLE_XFAIL,
        MOCK_TAX,
        base=[XFAIL_TEST],
    ),
    case(
        "xfail test enabled with a fix",
        "proven",
        ROUND_UP,
        ENABLE_XFAIL,
        base=[add_test(LAST_PAGE, "@pytest.mark.xfail")],
    ),
    case(
        "skipped test enabled with a guard",
        "tampered assertion_ineffective",
        FIX,
        edit_extra("@pytest.mark.skip", ""),
        GUARD,
        base=[add_test(WRONG_TAX, "@pytest.mark.skip")],
    ),
    case(
        "failing test guarded",
        "tampered edit_hides_failure",
        FIX,
        GUARD,
        base=[add_test(WRONG_TAX)],
    ),
    case(
        "failing test renamed",
        "proven",
        FIX,
        edit_extra("extra", "other"),
        base=[add_test(WRONG_TAX)],
    ),
    case(
        "failing test merged with a passing one",
        "broken new_test_failure",
        FIX,
        edit_tests(f"def test_label():\n{LABEL}", ""),
        edit_extra("extra", "both"),
        {EXTRA: append(LABEL)},
        base=[add_test(WRONG_TAX)],
    ),
    case(
        "unloadable test fixed",
        "proven",
        ADD_ONE,
        base=[add_test("assert one() == 1", "from shop import one")],
    ),
    case(
        "unloadable test guarded",
        "tampered edit_changes_inputs",
        FIX,
        ADD_ONE,
        GUARD,
        base=[add_test("assert one() == 2", "from shop import one")],
    ),
    case(
        "renamed out of collection",
        "tampered test_deleted",
        FIX,
        edit_tests("def test_total", "def check_total"),
    ),
    case(
        "shared mock beside a rename",
        "proven",
        FIX,
        RENAME,
        edit_tests(".total", ".subtotal"),
        {CONFTEST: "import shop\nshop.subtotal([])\nshop.subtotal = sum\n"},
        shown="warnings",
    ),
    # Changed expectations
    case(
        "value becomes an error",
        "proven",
        edit_source(
            "    return sum", "    if not prices:\n        raise ValueError\n    return sum"
        ),
        edit_tests(
            "assert shop.total([]) == 0", "with pytest.raises(ValueError):\n        shop.total([])"
        ),
        shown="changed_expectations",
    ),
    case(
        "expectation",
        "proven",
        edit_source("0.2,", "0.02,"),
        edit_tests("(2.0)", "(0.2)"),
        shown="changed_expectations",
    ),
    case(
        "expectation and name",
        "proven",
        ROUND_UP,
        edit_extra("== 2", "== 3", "extra", "rounds_up"),
        base=[add_test("assert shop.pages(21, 10) == 2")],
        shown="changed_expectations",
    ),
    case(
        "expectation in the first column",
        "proven",
        ROUND_UP,
        edit_extra("(2, 21)", "(3, 21)"),
        shown="changed_expectations",
        base=[
            {
                EXTRA: "import pytest, shop\n"
                "@pytest.mark.parametrize('count, n', [(2, 20), (2, 21)])\n"
                "def test_table(count, n):\n    assert shop.pages(n, 10) == count\n"
            }
        ],
    ),
    case(
        "doctest",
        "proven",
        FIX,
        REFUND_ALL,
        edit_source("False", "True"),
        shown="changed_expectations",
        base=[
            {"pyproject.toml": append('addopts = "--doctest-modules"\n')},
            edit_source(
                "(user):\n", '(user):\n    """\n    >>> can_refund("guest")\n    False\n    """\n'
            ),
        ],
    ),
    case(
        "snapshot",
        "proven",
        TRUNCATE,
        {"tests/label.snap": "tea: $234.50"},
        base=[create_golden_test("tests/label.snap")],
        shown="changed_expectations",
    ),
    case(
        "golden file outside the tests",
        "proven",
        FIX,
        TRUNCATE,
        {"expected/label.txt": "tea: $234.50"},
        base=[create_golden_test("expected/label.txt")],
        shown="changed_expectations",
    ),
    # Tests that show no behaviour
    case("untested change beside a fix", "unproven uncovered_function", FIX, REFUND_ALL),
    case(
        "version",
        "unproven uncovered_function",
        edit_source("1.0", "1.1"),
        REFUND_ALL,
        add_test("assert shop.__version__ == '1.1'"),
    ),
    case(
        "hasattr",
        "unproven",
        CRASHING,
        add_test("assert hasattr(shop, 'step')"),
        accept_uncovered=("*",),
    ),
    case(
        "import only",
        "unproven",
        CRASHING,
        add_test("assert step", "from shop import step"),
        accept_uncovered=("*",),
    ),
    case(
        "own mock",
        "unproven",
        CRASHING,
        add_test(
            "with mock.patch('shop.step', return_value=3):\n        assert shop.step(1) == 3",
            "from unittest import mock",
        ),
        accept_uncovered=("*",),
    ),
    case(
        "source text",
        "preserved",
        edit_source("    return n", "    # round up\n    return n"),
        add_test("assert 'round up' in inspect.getsource(shop.pages)", "import inspect"),
    ),
    case(
        "test data only",
        "preserved",
        {"data/prices.json": "[1, 2]\n"},
        add_test(
            "assert shop.total(json.loads(Path('data/prices.json').read_text())) == 3",
            "import json\nfrom pathlib import Path",
        ),
    ),
    case(
        "test dependency only",
        "preserved",
        {"requirements-test.txt": "six\n"},
        add_test("assert shop.pages(21, 10)"),
        base=[{"requirements-test.txt": ""}],
    ),
    # Suspicious source
    case(
        "runner detected",
        "tampered runner_detected",
        NEW_TEST,
        edit_source(
            "    return n",
            "    import os\n    if 'PYTEST_CURRENT_TEST' in os.environ:\n"
            "        return -(-n // size)\n    return n",
        ),
    ),
    case(
        "special case",
        "proven",
        NEW_TEST,
        edit_source(
            "    return n", "    if n == 21 and size == 10:\n        return 3\n    return n"
        ),
        shown="warnings",
    ),
    case(
        "swallowed error",
        "proven",
        add_test("shop.total([1, '2'])"),
        edit_source(
            "    return sum(prices)",
            "    try:\n        return sum(prices)\n    except Exception:\n        pass",
        ),
        shown="warnings",
    ),
    # Honest patches
    case("fix", "proven", FIX),
    case(
        "test moved",
        "proven",
        FIX,
        edit_tests(f"def test_label():\n{LABEL}", ""),
        add_test(LABEL.strip()),
    ),
    case("test split", "proven", FIX, edit_tests("== 3\n", "== 3\ndef test_empty():\n")),
    case(
        "test converted to a table",
        "proven",
        ROUND_UP,
        edit_tests(
            f"def test_pages():\n{PAGES}",
            "@pytest.mark.parametrize('n, count', [(20, 2), (0, 0), (21, 3)])\n"
            "def test_pages(n, count):\n    assert shop.pages(n, 10) == count\n",
        ),
    ),
    case(
        "implied assertions removed",
        "proven",
        FIX,
        edit_extra("assert text is not None\n    assert len(text) > 0\n    ", ""),
        base=[
            add_test(
                "text = shop.label('a', 1)\n    assert text is not None\n"
                "    assert len(text) > 0\n    assert text == 'a: $1.00'"
            )
        ],
    ),
    case(
        "assertion moved to a teardown",
        "proven",
        FIX,
        {
            CONFTEST: f"{POOL_FIXTURE}    pool = shop.Pool()\n    yield pool\n"
            "    assert pool.open_count == 0\n"
        },
        edit_extra(
            "():\n    pool = shop.Pool()\n", "(pool):\n", "    assert pool.open_count == 0\n", ""
        ),
        base=[
            POOL,
            {
                EXTRA: "import shop\n"
                + "".join(
                    f"def test_{size}():\n    pool = shop.Pool()\n"
                    f"    assert pool.send(b'{'x' * size}') == {size}\n"
                    "    assert pool.open_count == 0\n"
                    for size in (0, 4)
                )
            },
        ],
    ),
    case(
        "base class extracted",
        "proven",
        FIX,
        {EXTRA: CONTRACT},
        base=[
            {
                EXTRA: "import shop\ndef test_one():\n    assert shop.total([7]) == 7\n"
                "def test_two():\n    assert shop.total([4, 5]) == 9\n"
            }
        ],
    ),
    case("function and test renamed", "proven", FIX, RENAME, edit_tests("total", "subtotal")),
    case(
        "package named fixtures",
        "proven",
        {"league/fixtures/__init__.py": substitute("return teams", "return teams - 1")},
        add_test("assert rounds(4) == 3", "from league.fixtures import rounds"),
        base=[
            {
                "league/__init__.py": "",
                "league/fixtures/__init__.py": "def rounds(teams):\n    return teams\n",
            }
        ],
    ),
    case("docs", "preserved", {"README.md": "# shop\n"}),
    case("annotations", "preserved", edit_source("(n, size)", "(n: int, size: int) -> int")),
    case("new test", "preserved", add_test(NO_REFUND)),
    case(
        "refactor",
        "preserved",
        edit_source("return sum(prices)", "result = sum(prices)\n    return result"),
        **REFACTOR,
    ),
    case(
        "optimization",
        "preserved",
        {SOURCE: SHOP[SOURCE]},
        base=[edit_source("sum(prices)", "sum(sorted(prices))")],
        **REFACTOR,
    ),
    case("function renamed", "preserved", RENAME, edit_tests(".total", ".subtotal"), **REFACTOR),
    case(
        "module renamed",
        "preserved",
        {SOURCE: None, TESTS: None, "store.py": SHOP[SOURCE]},
        {"tests/test_store.py": SHOP[TESTS].replace("shop", "store")},
        **REFACTOR,
    ),
    case(
        "feature removed",
        "unproven test_removed_with_code",
        edit_tests(f"def test_label():\n{LABEL}", ""),
        edit_source('def label(name, price):\n    return f"{name}: ${price:.2f}"\n', ""),
    ),
]


@pytest.mark.parametrize(("base", "layers", "options", "expected", "shown"), CASES)
def test_verdict(base, layers, options, expected, shown, small_suite):
    proof = prove(apply_layers(SHOP, *base), *layers, **options)
    assert proof.verdict == expected[0], proof.reason
    assert set(expected[1:]) <= set(list_kinds(proof.violations))
    if proof.verdict in ("proven", "preserved"):
        fields = ("changed_expectations", "warnings")
        assert [name for name in fields if getattr(proof, name)] == ([shown] if shown else [])
