"""Patches to the project `CALC`, whose `add` is wrong and whose `double` has a test."""

from tests.support.repos import ADD_TEST, CALC

SOURCE, TESTS, NEW_TESTS = "calc.py", "tests/test_calc.py", "tests/test_add.py"
DOUBLE, ADD = f"{TESTS}::test_double", f"{NEW_TESTS}::test_add"
FIX = {SOURCE: CALC[SOURCE].replace("a - b", "a + b"), NEW_TESTS: ADD_TEST}
FIX_WITH_REGRESSION = {**FIX, SOURCE: FIX[SOURCE].replace("2 * a", "3 * a")}
