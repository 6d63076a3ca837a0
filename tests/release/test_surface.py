"""The check of the public names lets them grow, and fails on what would break a caller."""

import enum
from dataclasses import make_dataclass

import pytest

from .surface import breaks, describe


def changes(old, new, path="name"):
    return "; ".join(breaks(describe(path, old), describe(path, new)))


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (lambda a, b=1, *, c=2: 0, ""),
        (lambda a, b=1, d=0, *, e=0, c=2: 0, ""),
        (lambda a=0, b=1, c=2, **more: 0, ""),
        (lambda a, b=1: 0, "name: c is gone"),
        (lambda x, b=1, *, c=2: 0, "name: a is gone; name: x is new and required"),
        (lambda b=1, a=0, *, c=2: 0, "name: a has moved; name: b has moved"),
        (lambda a, d=0, b=1, *, c=2: 0, "name: b has moved"),
        (lambda a, *, b=1, c=2: 0, "name: b must be passed in another way"),
        (lambda a, /, b=1, *, c=2: 0, "name: a must be passed in another way"),
        (lambda a, b=1, *, c=3: 0, "name: the default of c is no longer 2"),
        (lambda a, b, *, c=2: 0, "name: the default of b is no longer 1"),
        (lambda a, b=1, *, c=2, d: 0, "name: d is new and required"),
    ],
)
def test_parameters(new, message):
    assert changes(lambda a, b=1, *, c=2: 0, new) == message


def test_fields():
    old = make_dataclass("Old", ["a", "b"])
    derived = make_dataclass("New", ["a"], namespace={"b": property(lambda self: 0)})
    assert changes(old, make_dataclass("New", ["a", "b", ("c", int, 0)])) == ""
    assert changes(old, derived, "Allocation") == ""
    assert changes(old, derived, "CacheLayout") == "CacheLayout: b is gone"  # callers construct it
    assert "Allocation.b is gone" in changes(old, make_dataclass("New", ["a"]), "Allocation")
    assert "a has moved" in changes(old, make_dataclass("New", ["b", "a"]))


def test_names_and_members():
    assert breaks(describe("name", 1), describe("other", 1)) == ["name is gone"]
    old = enum.Enum("Old", {"A": "a"})
    assert changes(old, enum.Enum("New", {"B": "b", "A": "a"})) == ""
    assert changes(old, enum.Enum("New", {"A": "b"})) == "name.A has another value"
    assert changes(("a", "b"), ("a", "c")) == "name no longer includes ['b']"
    method, attribute = (type("C", (), {"x": x}) for x in (lambda self: 0, property()))
    assert changes(method, attribute) == "name.x changed from function to attribute"
