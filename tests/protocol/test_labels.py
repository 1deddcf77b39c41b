import contextlib
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.protocol.spec_strategies import labels, selectors
from tidings.protocol.errors import InvalidError
from tidings.protocol.labels import (
    LABELS_MAX,
    SELECTOR_CHARS_MAX,
    SELECTOR_TERMS_MAX,
    Selector,
    Term,
    as_selector,
    label_value,
    make_labels,
)

ITEMS = {
    "web-eu": {"name": "shop/web", "app": "web", "region": "eu", "tag": ["new", "hot"]},
    "web-us": {"name": "shop/web2", "app": "web", "region": "us", "draft": ""},
    "batch": {"name": "shopping/x", "app": "batch"},
}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "web-eu web-us batch"),
        ("app=web", "web-eu web-us"),
        ("app == web , region=eu,", "web-eu"),
        ("region=eu, region=us", "web-eu web-us"),
        ("region!=eu", "web-us batch"),
        ("region in (eu, asia)", "web-eu"),
        ("region notin (eu,us)", "batch"),
        ("region not in (eu)", "web-us batch"),
        ("draft", "web-us"),
        ("region=", "web-eu web-us"),
        ("!region", "batch"),
        ("tag=hot", "web-eu"),
        ("app:prefix=ba", "batch"),
        ("name=shop/web", "web-eu"),
        ("prefix=shop/", "web-eu web-us"),
        ("prefix!=shop/", "batch"),
        ("prefix=shopping/, name=shop/web", "web-eu batch"),
        ("app=nothing", ""),
    ],
)
def test_selects(text, expected):
    selector = Selector.parse(text)
    assert [key for key in ITEMS if selector.matches(make_labels(ITEMS[key]))] == expected.split()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("app in ()", "a value in the list for 'app' is missing"),
        ("app in (a,,b)", "is missing"),
        ("app in (a", "cannot read 'app in (a'"),
        ("app=web region=eu", "with commas"),
        ("app=a,,tag=b", "cannot read ',tag=b'"),
        ("!app=web", "cannot read"),
        ("app, app=web", "both with and without a value"),
        ("app=we*", "holds '*'"),
        ("a=1", "too short"),
        ("prefix=shop", "does not end in '/'"),
        ("app=\x1b[2J", r"holds '\x1b'"),
    ],
)
def test_a_wrong_selector_is_explained(text, said):
    with pytest.raises(InvalidError, match=re.escape(said)):
        Selector.parse(text)


@pytest.mark.parametrize(
    "text",
    [
        "a" * (SELECTOR_CHARS_MAX + 1),
        " " * (SELECTOR_CHARS_MAX - 1) + "(",
        "app" + " " * (SELECTOR_CHARS_MAX - 4) + "x",
        ",".join(f"app={n}" for n in range(SELECTOR_TERMS_MAX + 1)),
    ],
    ids=["long", "spaces", "inner spaces", "terms"],
)
def test_a_huge_selector_gets_a_short_error(text):
    with pytest.raises(InvalidError) as caught:
        Selector.parse(text)
    assert len(str(caught.value)) < 400


@settings(deadline=None)
@given(selectors)
def test_a_selector_reads_its_own_text(selector):
    assert Selector.parse(str(selector)) == selector


@settings(deadline=None)
@given(selectors, labels)
def test_matching_follows_the_definition(selector, pairs):
    def hit(term):
        values = [value for name, value in pairs if name == term.name]
        return any(
            not term.value or value == term.value or (term.prefix and value.startswith(term.value))
            for value in values
        )

    included = all(
        any(hit(other) for other in selector.include if other.name == term.name)
        for term in selector.include
    )
    assert selector.matches(pairs) == (included and not any(map(hit, selector.exclude)))


@settings(deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*"=!,() /\n\0", "in", "notin", "aa", ":prefix", "prefix"])))
def test_any_text_is_a_selector_or_is_refused(pieces):
    with contextlib.suppress(InvalidError):
        selector = Selector.parse("".join(pieces))
        assert Selector.parse(str(selector)) == selector


def test_as_selector_takes_text_or_a_selector():
    selector = Selector((Term("app", "web"),))
    assert as_selector("app=web") == as_selector(selector) == selector
    with pytest.raises(InvalidError, match="not a selector"):
        as_selector({"app": "web"})


def test_labels_are_sorted_and_unique():
    made = make_labels({"tag": ["b", "a", "b"], "app": "web"})
    assert made == (("app", "web"), ("tag", "a"), ("tag", "b"))
    assert make_labels(reversed(made)) == made
    assert (label_value(made, "tag"), label_value(made, "zone", "none")) == ("a", "none")


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ({"app": 7}, "is not text"),
        ({"app": "two words"}, "holds ' '"),
        ({"app": "x" * 1025}, "too long"),
        ({"é" * 33: "x"}, "too long"),
        ({"app": ["", "x"]}, "both empty and"),
        ("app=web", "not a mapping"),
        (["app=web"], "not a pair"),
        ({f"l{n}": "" for n in range(LABELS_MAX + 1)}, "use fewer"),
    ],
)
def test_wrong_labels_are_explained(value, said):
    with pytest.raises(InvalidError, match=said):
        make_labels(value)
