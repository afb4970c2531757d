"""Three processes agree on values and on failures, however their blocks nest and whoever catches what."""

import json
import os
import re
import subprocess
import sys

from tests.helpers import ROOT, free_ports


def test_three_processes_agree():
    (port,) = free_ports(1)
    command = sys.executable, "-m", "tests.parallel.agreeing", str(port), "3"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    workers = [
        subprocess.Popen([*command, str(index)], cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)
        for index in range(3)
    ]
    try:
        outputs = [worker.communicate(timeout=300)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    first, second, last = (json.loads(re.search("outcomes (.*)", output)[1]) for output in outputs)

    agreed = [[3, 3], [{"a": ""}, {"a": ","}, {"a": ",,"}], 1, "from 0"]
    assert [one.pop("values") for one in (first, second, last)] == [[*agreed, 3], [*agreed, 0], [*agreed, 0]]
    assert first == second
    assert first.pop("keys_left") == last.pop("keys_left") <= 3
    assert first.pop("caught_by_all") == last.pop("caught_by_all") == [1, 1, 1]
    assert first == {
        "failure": ["PeerError", "Process 2 could not save: away", 7, True],
        "nested": ["PeerError", "Process 2 could not save: away", 7, True],
        "caught_by_some": ["PeerError", "In process 2: away", 7, True],
        "caught_within_the_failed_block": ["PeerError", "In process 2: away", 7, True],
        "raised_again_from_another_thread": ["PeerError", "Process 2 could not save: away", 7, False],
    }
    assert last == {case: ["StorageError", "away", 7, is_shared] for case, (*_, is_shared) in first.items()}
