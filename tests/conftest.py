import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("COVIDNETS_TEST_DATA"):
        pytest.skip("needs real scans: set COVIDNETS_TEST_DATA")
    return Path(os.environ["COVIDNETS_TEST_DATA"])
