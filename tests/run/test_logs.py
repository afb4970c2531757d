import errno
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from yalm_jax.run import logs
from yalm_jax.run.logs import Log


@given(st.lists(st.integers(-1, 20), max_size=30))
def test_rows_that_the_disk_refuses_are_written_later_whole_and_once(tmp_path_factory, room):
    class Unreliable(io.FileIO):
        def write(self, content):
            if (count := room.pop() if room else len(content)) < 1:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(content[:count])

    log, rows = Log(tmp_path_factory.mktemp("log") / "metrics.jsonl"), [{"step": n} for n in range(40)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logs, "FileIO", Unreliable)
        for row in rows:
            log.append(row)
        log.close()
    assert log.path.read_bytes() == b"".join(map(logs.json_line, rows))


def test_a_line_that_a_kill_cut_short_does_not_spoil_the_next(tmp_path):
    (tmp_path / "events.jsonl").write_text('{"step": 1}\n{"step": 2, "ev')
    log = Log(tmp_path / "events.jsonl")
    log.append({"step": 3})
    log.close()
    assert list(log.rows()) == [{"step": 1}, {"step": 3}]
