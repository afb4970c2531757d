import json
import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="the soak limits another process's file size")
def test_a_short_soak():
    output = subprocess.check_output(
        [sys.executable, "-m", "scripts.bench.stability.soak", "--kills=6"],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    )
    counts = json.loads(output)
    assert counts["kills"] == 6
    assert counts["committed steps"] > 0
