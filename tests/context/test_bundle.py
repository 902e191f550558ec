import re
from dataclasses import replace

import msgspec
import pytest

from patchloop.context import Bundle, build_bundle
from tests.support.repos import CALC, commit_files, make_repo, write_files

LONG_SOURCE = "".join(f"def step_{n}(order):\n    return order + {n}\n\n\n" for n in range(600))
ISSUE = "Cart.total is wrong"


async def test_tiny_repository_is_bundled_whole(tmp_path, settings):
    bundle = await build_bundle("add subtracts", make_repo(tmp_path, CALC), settings)
    assert bundle.paths[:2] == ("calc.py", "tests/test_calc.py")
    for path in bundle.paths:
        assert f"{path}\n```\n{CALC[path]}```" in bundle.text
    assert len(bundle.text) < sum(map(len, CALC.values())) + 100


async def test_bundle_round_trips_through_json(tmp_path, settings):
    bundle = await build_bundle("add subtracts", make_repo(tmp_path, CALC), settings)
    assert msgspec.json.decode(msgspec.json.encode(bundle), type=Bundle) == bundle


@pytest.mark.parametrize(
    ("max_hops", "expected"),
    [
        (0, {}),
        (1, {"shop/prices.py": "linked to shop/cart.py"}),
        (
            2,
            {
                "shop/prices.py": "linked to shop/cart.py",
                "shop/rounding.py": "linked to shop/prices.py",
            },
        ),
    ],
)
async def test_imports_are_followed_up_to_max_hops(shop_repo, settings, max_hops, expected):
    import_chain = {
        "shop/prices.py": "from . import rounding\n",
        "shop/rounding.py": "import shop.digits\n",
        "shop/digits.py": "x = 1\n",
    }
    distractors = {f"shop/cart_total_{n}.py": "def wrong(cart): cart.total\n" for n in range(2)}
    commit_files(shop_repo, import_chain | distractors)
    settings = replace(settings, context_graph_max_hops=max_hops)
    bundle = await build_bundle(ISSUE, shop_repo, settings)
    reasons = {file.path: file.reasons[0] for file in bundle.files}
    assert {path: text for path, text in reasons.items() if text.startswith("linked")} == expected


async def test_go_files_are_linked_by_identifiers(tmp_path, settings):
    files = {f"cart{n}.go": f"package a\nfunc Total{n}() {{ /* total */ }}\n" for n in range(2)}
    files["cart.go"] = "package a\nfunc Total() { addDuty() }\n"
    files["duty.go"] = "package a\nfunc addDuty() {}\n"
    bundle = await build_bundle("Total() is wrong", make_repo(tmp_path, files), settings)
    assert {file.path: file.reasons[0] for file in bundle.files}["duty.go"] == "linked to cart.go"


async def test_long_file_is_excerpted_verbatim_with_an_outline(shop_repo, settings):
    commit_files(shop_repo, {"shop/steps.py": LONG_SOURCE})
    settings = replace(settings, context_max_chars=9000)
    bundle = await build_bundle("step_431 is off", shop_repo, settings)
    assert (bundle.files[0].path, bundle.files[0].form) == ("shop/steps.py", "excerpt")
    assert "def step_431(order):\n    return order + 431\n" in bundle.text
    assert "shop/steps.py defines, by line: " in bundle.text
    snippet_pattern = r"(?s)steps.py, lines (\d+)-(\d+) of 2400\n```\n(.*?)\n```"
    snippets = re.findall(snippet_pattern, bundle.text)
    assert snippets
    for first, last, text in snippets:
        assert text.split("\n") == LONG_SOURCE.split("\n")[int(first) - 1 : int(last)]


@pytest.mark.parametrize("max_chars", [1, 60, 400, 3000, 30_000])
async def test_character_and_file_limits_are_respected(shop_repo, settings, max_chars):
    source = LONG_SOURCE[:9000] + "cart.total\n"
    commit_files(shop_repo, {f"shop/cart_{n}.py": source for n in range(6)})
    settings = replace(settings, context_max_chars=max_chars, context_max_files=4)
    bundle = await build_bundle(ISSUE, shop_repo, settings)
    assert len(bundle.text) <= max_chars
    assert len(bundle.paths) <= 4
    if max_chars >= 3000:
        assert bundle.paths[:2] == ("shop/cart.py", "tests/test_cart.py")


async def test_symbolic_links_are_not_followed(shop_repo, settings, tmp_path):
    write_files(tmp_path, {"outside/cart.py": "cart total OUTSIDE\n"})
    (shop_repo / "total.py").symlink_to(tmp_path / "outside/cart.py")
    commit_files(shop_repo, {"lib/cart.py": "cart"})
    write_files(shop_repo, {"lib/cart.py": None})
    (shop_repo / "lib").rmdir()
    (shop_repo / "lib").symlink_to(tmp_path / "outside")
    bundle = await build_bundle("Cart total: see total.py and lib/cart.py", shop_repo, settings)
    assert "shop/cart.py" in bundle.paths
    assert "OUTSIDE" not in bundle.text


async def test_secrets_are_excluded_or_redacted(shop_repo, settings):
    api_key = "sk-0123456789abcdef"
    commit_files(shop_repo, {".env": "cart total SECRET", "a.py": f"total = '{api_key}'"})
    settings = replace(settings, openai_api_key=api_key)
    bundle = await build_bundle("Cart total: see .env and a.py", shop_repo, settings)
    assert "a.py" in bundle.paths
    assert not re.search(f"SECRET|{api_key}", bundle.text)


async def test_model_adds_hints_and_summaries(shop_repo, settings):
    commit_files(shop_repo, {"shop/steps.py": LONG_SOURCE})

    async def complete_prompt(prompt):
        return "- shop/steps.py\n- step_7" if "Repository:" in prompt else "Counts\nup."

    settings = replace(settings, context_max_chars=9000)
    bundle = await build_bundle(
        "Nothing works", shop_repo, settings, request_completion=complete_prompt
    )
    assert bundle.hints == ("shop/steps.py", "step_7")
    assert bundle.paths[0] == "shop/steps.py"
    assert bundle.text.endswith("shop/steps.py in short: Counts up.")


async def test_empty_repository_gives_an_empty_bundle(tmp_path, settings):
    assert await build_bundle("Start", make_repo(tmp_path, {}), settings) == Bundle("", ())
