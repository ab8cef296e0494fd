"""Tests that docs/catalogue.md matches the standard library and its test cases."""

from tests import catalogue


def test_the_catalogue_is_current():
    assert catalogue.PAGE_PATH.read_text(encoding="utf-8") == catalogue.render_page(), "run `python -m tests.catalogue`"
