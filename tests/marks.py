import pytest


def opt_in_unless(names, by_default):
    """Parameters, of which a plain run takes only some."""
    assert set(by_default) <= set(names)
    return [pytest.param(name, marks=() if name in by_default else pytest.mark.opt_in) for name in names]
