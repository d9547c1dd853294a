"""Runs one script on an original and on its stand-in. A script yields all that it observes."""

import numpy as np

from sartor import SartorError


class Raised:
    """Equal where an `except` for the original's class would catch the stand-in's error."""

    def __init__(self, error):
        self.error = error


def attempt(function, *arguments, **keywords):
    """The error that the call must raise."""
    try:
        function(*arguments, **keywords)
    except Exception as error:  # noqa: BLE001 - its class is what the script observes
        return Raised(error.with_traceback(None))
    raise AssertionError(f"{function} accepted {arguments} {keywords}")


def assert_alike(own, original, where="", tolerance=1e-4):
    """Floats may differ by `tolerance` times the largest in their array."""
    if isinstance(original, Raised):
        caught_by = [kind.__name__ for kind in type(own.error).__mro__]
        assert type(original.error).__name__ in caught_by, (where, own.error, original.error)
        assert isinstance(own.error, SartorError | TypeError | AttributeError), (where, own.error)
        return
    assert type(own) is type(original) or isinstance(own, np.integer), (where, own, original)
    if isinstance(original, dict):
        assert list(own) == list(original), where
        for key in original:
            assert_alike(own[key], original[key], f"{where}[{key!r}]", tolerance)
    elif isinstance(original, list | tuple):
        assert len(own) == len(original), (where, own, original)
        for number, pair in enumerate(zip(own, original, strict=True)):
            assert_alike(*pair, f"{where}[{number}]", tolerance)
    elif isinstance(original, np.ndarray | np.generic):
        assert (own.shape, own.dtype) == (original.shape, original.dtype), where
        is_float = original.dtype.kind in "fc"
        allowed = tolerance * np.abs(original).max(initial=0) if is_float else 0
        np.testing.assert_allclose(own, original, rtol=0, atol=allowed, err_msg=where)
    else:
        assert own == original, (where, own, original)


def assert_same_run(script, stand_in, original, *arguments):
    expected = list(script(original, *arguments))
    assert expected
    assert_alike(list(script(stand_in, *arguments)), expected, script.__name__)


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)
