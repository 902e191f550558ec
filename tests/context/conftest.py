import pytest

from tests.support.repos import make_repo
from tests.support.shop import SHOP_FILES


@pytest.fixture
def shop_repo(tmp_path):
    return make_repo(tmp_path / "shop", SHOP_FILES)
