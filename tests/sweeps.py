import pytest


def sweep(cases, *, always):
    """Parameters, of which all but `always` need --sweeps."""
    return [
        pytest.param(*case if isinstance(case, tuple) else [case], marks=[] if case in always else [pytest.mark.sweep])
        for case in dict.fromkeys([*always, *cases])
    ]
