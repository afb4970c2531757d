"""ladder.json: a ladder's runs, its fit and its forecast. `yalm ladder --json` prints the same."""

import dataclasses
import json

import msgspec

from yalm_jax import storage
from yalm_jax.run import schemas
from yalm_jax.storage.records import parse_record

LADDER = "ladder.json"
FORMAT_VERSION = 1
MAX_BYTES = 1 << 22
SIZE_COLUMNS = "Width", "Parameters", "Tokens", "FLOPs", "Rate"


@dataclasses.dataclass
class Run:
    run_dir: str
    lr: float
    seed: int
    loss: float | None
    """The final validation loss, unless it diverged."""
    diverged: bool


@dataclasses.dataclass
class Size:
    width: int
    layers: int
    parameters: int
    active_parameters: int
    batch_size: int
    steps: int
    tokens: int
    flops: float
    lr: float
    run_dir: str

    def cells(self) -> list[str]:
        """As tables show it, under `SIZE_COLUMNS`."""
        counts = (f"{count:,}" for count in (self.width, self.parameters, self.tokens))
        return [*counts, f"{self.flops:.3g}", f"{self.lr:g}"]


@dataclasses.dataclass
class Rung(Size):
    loss: float | None
    """The mean over its runs that did not diverge."""
    diverged: bool
    runs: list[Run]
    """One for each seed."""


@dataclasses.dataclass
class Fit:
    """loss = floor + scale * flops ** -exponent."""

    floor: float
    scale: float
    exponent: float
    error: float
    """The largest share by which a rung lies off the curve."""


@dataclasses.dataclass
class Forecast(Size):
    loss: float
    low: float
    high: float
    config: str
    """The file that `yalm train` takes."""
    epochs: float
    target: str | None
    days: float | None
    """The planner's estimate on `target`, if a budget chose the size."""


@dataclasses.dataclass
class LadderRecord:
    version: int = FORMAT_VERSION
    sweep: list[Run] = dataclasses.field(default_factory=list)
    rungs: list[Rung] = dataclasses.field(default_factory=list)
    fit: Fit | None = None
    forecast: Forecast | None = None
    pending: list[str] = dataclasses.field(default_factory=list)
    """The runs that other shards have yet to end."""
    problem: str | None = None
    """Why there is no forecast."""

    def dump(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=1)


def show_loss(loss: float | None) -> str:
    return "diverged" if loss is None else f"{loss:.4f}"


def write_ladder(folder: str, record: LadderRecord) -> None:
    storage.write(f"{folder}/{LADDER}", record.dump().encode())


def read_ladder(folder: str) -> LadderRecord | None:
    """None if the folder holds no ladder that has ended."""
    if not storage.is_file(file := f"{storage.absolute(folder)}/{LADDER}"):
        return None
    content = storage.read(file, slice(MAX_BYTES + 1))
    stored = parse_record(content, file, schemas.LADDER, "Run the ladder's command again.", MAX_BYTES)
    return msgspec.convert(stored, LadderRecord, from_attributes=True)
