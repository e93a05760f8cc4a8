import pytest

from saliq.core.errors import first_line


@pytest.mark.parametrize(
    ("error", "gist"),
    [
        (ValueError("\nToo wide.\nA long account follows."), "Too wide."),
        (MemoryError(), "MemoryError"),
        (KeyError("swoosh"), "'swoosh' was not found"),
        (KeyError(3), "3 was not found"),
        (KeyError("No such head.\nThe heads are:"), "No such head."),
        (KeyError(), "KeyError"),
    ],
    ids=repr,
)
def test_gist_of_another_librarys_error(error, gist):
    assert first_line(error) == gist
