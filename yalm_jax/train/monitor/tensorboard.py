"""TensorBoard's event file."""

import contextlib
import logging
import sys
import time
from pathlib import Path

# tensorboardX imports PyTorch where it finds it, for one annotation. That would add seconds to each launch.
sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
try:
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.proto.summary_pb2 import Summary
    from tensorboardX.record_writer import RecordWriter
finally:
    if sys.modules["torch"] is None:
        del sys.modules["torch"]

log = logging.getLogger(__name__)


class TensorBoard:
    """Writes scalars on the caller's thread: `SummaryWriter` blocks for good once an error ends its own."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._records: RecordWriter | None = None
        try:
            folder.mkdir(exist_ok=True)
            self._records = RecordWriter(str(folder / f"events.out.tfevents.{time.time():.6f}"))
        except OSError as error:
            log.warning("TensorBoard gets nothing from this launch: %s", error)
        self._write(Event(file_version="brain.Event:2"))
        # This hides what an earlier launch logged from this step on.
        self._write(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def add(self, step: int, scalars: dict[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write(Event(step=step, summary=Summary(value=values)))

    def close(self) -> None:
        if self._records:
            with contextlib.suppress(OSError):  # already warned of
                self._records.close()
        self._records = None

    def _write(self, event: Event) -> None:
        if self._records is None:
            return
        event.wall_time = time.time()
        try:
            self._records.write(event.SerializeToString())
            self._records.flush()
        except OSError as error:
            log.warning("TensorBoard gets no more from this launch: %s", error)
            self.close()
