import pytest

from tests.faults.table import FAULTS
from tests.lab import ROOT


@pytest.mark.parametrize("name", FAULTS)
def test_a_past_fault_fits_todays_code_and_names_a_test(name):
    fault = FAULTS[name]
    file, _, test = fault.test.partition("::")
    assert (ROOT / fault.file).read_text().count(fault.right) == 1
    assert f"def {test.partition('[')[0]}(" in (ROOT / file).read_text()
