import json
import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="the soak needs Linux's limits on other processes")
@pytest.mark.xdist_group("s3")
def test_a_short_soak_in_a_bucket(bucket):
    options = "--long-faults", f"--bucket={bucket}"
    output = subprocess.check_output(
        [sys.executable, "-m", "scripts.bench.stability.soak", "--kills=2", *options],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    )
    counts = json.loads(output)
    assert counts["kills"] == 2
    assert counts["launches with a failed save"] > 0
    assert counts["committed steps"] > 1
