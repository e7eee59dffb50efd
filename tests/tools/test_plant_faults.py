"""The list of faults keeps up with the scripts. Planting them takes minutes, and is left to plant_faults.py."""

import pytest
from helpers import ROOT
from plant_faults import FAULTS, catchers


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_a_fault_has_a_test_and_one_place_in_each_script(fault):
    assert len(catchers(fault)) == 1
    for script in fault.scripts.replace("+", " ").split():
        source = (ROOT / "algos" / f"{script}.py").read_text()
        assert source.count(fault.right) == 1, script
        compile(source.replace(fault.right, fault.wrong), script, "exec")
