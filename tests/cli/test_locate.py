import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.repos import make_repo
from tests.support.shop import SHOP_FILES


@pytest.fixture
def shop(tmp_path):
    return make_repo(tmp_path / "shop", SHOP_FILES | {"shop/\x1b[2Jreceipt.py": "x = 1\n"})


@pytest.mark.slow
def test_concurrent_processes_print_the_same_json(cli, shop, tmp_path):
    issue = tmp_path / "issue.md"
    issue.write_bytes(b"\xef\xbb\xbf\r\n# send_receipt fails\r\n\r\ncaf\xe9")
    arguments = ("locate", "--repo", shop, "--issue-file", issue, "--top", 2, "--json")
    with ThreadPoolExecutor() as pool:
        first_files, second_files = pool.map(
            lambda _: json.loads(cli(*arguments).stdout)["files"], range(2)
        )
    assert first_files == second_files
    assert len(first_files) == 2
    assert first_files[0]["path"] == "shop/mail.py"
    assert first_files[0].keys() == {"path", "score", "reasons", "symbols", "lines"}


@pytest.mark.slow
def test_text_output_is_sanitized_and_imports_no_large_library(cli, shop):
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    process = cli("locate", "send_receipt", "fails", cwd=shop, env=env)
    assert "shop/mail.py:1\n      send_receipt (1-2)\n      defines send_receipt" in process.stdout
    assert "shop/?[2Jreceipt.py" in process.stdout
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "sqlite3" in imported_modules
    assert not imported_modules & {"numpy", "pydantic", "rich", "jinja2", "httpx2"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "either as TEXT or"), (["x", "--repo", "."], "not a usable git repository")],
    ids=["no issue", "no repository"],
)
def test_usage_error_exits_with_2(invoke_cli, arguments, message):
    result = invoke_cli("locate", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
