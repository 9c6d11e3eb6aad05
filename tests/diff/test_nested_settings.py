import pytest

from pytest_graphsnap.diff.detect.nested_settings import unequal_settings


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ({"a": 0, "b": (1, 2)}, {"a": 0.0, "b": (1, 3)}, [("b[1]", 2, 3, True)]),
        ({"eps": 1e-30}, {"eps": 1e-31}, [("eps", 1e-30, 1e-31, True)]),
        ({"at": (1, 2)}, {"at": (2, 1)}, [("at[0]", 1, 2, True), ("at[1]", 2, 1, True)]),
        ({"at": (1,)}, {"at": (1, 0)}, [("at[1]", None, 0, False)]),
        ({"__a": 1}, {"b": None}, [("__a", 1, None, False), ("b", None, None, False)]),
        ({"a": None}, {"a": (1, 2)}, [("a", None, (1, 2), True)]),
    ],
)
def test_each_difference_has_its_path(old, new, expected):
    assert list(unequal_settings(old, new)) == expected
