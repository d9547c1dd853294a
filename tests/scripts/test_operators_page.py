import onnx
import pytest

from tools import operators


def test_the_page_of_operators_is_current():
    written = operators.PAGE.read_text()
    if f"with onnx {onnx.__version__}." not in written:
        pytest.skip("the page was made from the cases of another release of onnx")
    assert written.splitlines() == operators.page().splitlines(), "run `make operators`"
