"""A documented program must keep working. A line of the surface goes only with a step in CHANGELOG.md."""

from importlib.resources import files

import public_surface


def test_the_surface_is_as_recorded():
    recorded = set(public_surface.FILE.read_text("utf-8").splitlines())
    found = set(public_surface.text().splitlines())
    assert recorded - found == set(), "these have changed or gone"
    assert found - recorded == set(), "these are new: run `make docs`"


def test_the_package_is_typed():
    assert files("ggmlops").joinpath("py.typed").is_file()
