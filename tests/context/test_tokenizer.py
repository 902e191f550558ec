import pytest

from patchloop.context.tokenizer import extract_terms


@pytest.mark.parametrize(
    "identifier", ["parse_http_config", "parseHTTPConfig", "PARSE_HTTP_CONFIG", "_ParseHttpConfig"]
)
def test_naming_styles_give_the_same_terms(identifier):
    assert extract_terms(identifier) == ["pars", "http", "config", "_parsehttpconfig"]


@pytest.mark.parametrize(
    "words", ["validate validation validating", "query queries", "cache cached", "class classes"]
)
def test_inflections_share_a_stem(words):
    assert len(set(extract_terms(words))) == 1
