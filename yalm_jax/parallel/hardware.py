"""The published figures of accelerators, and the names of clusters of them."""

import dataclasses
import re

from yalm_jax.errors import UserError, require

GIB = 1 << 30
MAX_CHIPS = 1 << 16
GPU_MEMORY_SHARE = 0.9
"""What `yalm train` asks of a GPU. NCCL and the driver need the rest."""

# Dense bf16 TFLOP/s of one JAX device. The first name found in the device's kind counts.
PEAK_TFLOPS = {
    "GB300": 2500,
    "GB200": 2500,
    "B300": 2250,
    "B200": 2250,
    "H100 PCIe": 756,
    "H800 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H800": 989,
    "H200": 989,
    "GH200": 989,
    "H20": 148,
    "L40S": 362,
    "A100": 312,
    "A800": 312,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5e": 197,
    "TPU v5": 459,
    "TPU v6": 918,
    "TPU7x": 2307 / 2,
}


def peak_flops(device_kind: str) -> float | None:
    """A device's peak FLOP/s in bf16, or None if its kind is unknown."""
    if "MIG" in device_kind:  # an unknown fraction of a card
        return None
    words = f" {device_kind.replace('-', ' ')}"
    for name, tflops in PEAK_TFLOPS.items():
        _, found, after = words.partition(f" {name}")
        if found and not after[:1].isdigit():  # an RTX A1000 is no A100
            return tflops * 1e12
    return None


@dataclasses.dataclass(frozen=True)
class Chip:
    """An accelerator, as one JAX device. Speeds are in GB/s, in one direction."""

    kind: str
    """Its `device_kind` in JAX."""
    memory_gib: float
    memory_speed: int
    link_speed: int
    """To its neighbours: all of NVLink, or both ways round one ring of a TPU's torus."""
    network_speed: float
    """To other nodes or slices."""
    island: int
    """The most devices that those links join: a node, an NVLink rack or a TPU pod."""
    architecture: str = ""
    """A GPU's generation, such as hopper."""
    torus: int = 0
    """The number of dimensions of a TPU's torus, or 0 for a GPU."""

    @property
    def platform(self) -> str:
        return "tpu" if self.torus else "gpu"

    @property
    def flops(self) -> float:
        return peak_flops(self.kind) or 0.0

    @property
    def usable_bytes(self) -> int:
        return int(self.memory_gib * GIB * (1 if self.torus else GPU_MEMORY_SHARE))


CHIPS = {
    "a100-40gb": Chip("NVIDIA A100-SXM4-40GB", 39.4, 1555, 300, 25, 8, "ampere"),
    "a100-80gb": Chip("NVIDIA A100-SXM4-80GB", 79.1, 2039, 300, 25, 8, "ampere"),
    "a800": Chip("NVIDIA A800-SXM4-80GB", 79.1, 2039, 200, 25, 8, "ampere"),
    "h100": Chip("NVIDIA H100 80GB HBM3", 79.1, 3350, 450, 50, 8, "hopper"),
    "h800": Chip("NVIDIA H800", 79.1, 3350, 200, 50, 8, "hopper"),
    "h200": Chip("NVIDIA H200", 139.7, 4800, 450, 50, 8, "hopper"),
    "gh200": Chip("NVIDIA GH200 480GB", 95.0, 4000, 450, 25, 4, "hopper"),
    "b200": Chip("NVIDIA B200", 178.3, 7672, 900, 50, 8, "blackwell"),
    "gb200": Chip("NVIDIA GB200", 184.3, 7928, 900, 50, 72, "blackwell"),
    "v4": Chip("TPU v4", 30.75, 1200, 90, 6.25, 4096, torus=3),
    "v5e": Chip("TPU v5 lite", 15.75, 819, 90, 3.125, 256, torus=2),
    "v5p": Chip("TPU v5", 95.0, 2765, 180, 6.25, 6144, torus=3),
    "v6e": Chip("TPU v6 lite", 31.25, 1640, 180, 12.5, 256, torus=2),
    # Half a chip: each of its two cores is a device with its own memory.
    "tpu7x": Chip("TPU7x", 94.7, 3690, 90, 6.25, 18_432, torus=3),
}
_ALIASES = {"h100-80gb": "h100", "h200-141gb": "h200", "v5litepod": "v5e", "7x": "tpu7x", "v7x": "tpu7x"}
_CORES_PER_DEVICE = {"v4": 2, "v5p": 2}
"""Google's names for slices count cores: a v4-1024 has 512 devices."""


@dataclasses.dataclass(frozen=True)
class Target:
    """A cluster: equal groups of one kind of chip, with fast links inside a group."""

    name: str
    islands: int
    """The number of nodes or slices."""
    island_size: int

    @property
    def chip(self) -> Chip:
        return CHIPS[self.name]

    @property
    def size(self) -> int:
        return self.islands * self.island_size

    def __str__(self) -> str:
        sliced = self.chip.torus and self.islands > 1
        return f"{self.name}:{self.islands}x{self.island_size}" if sliced else f"{self.name}:{self.size}"


def parse_target(text: str) -> Target:
    """Reads CHIP, CHIP:COUNT, CHIP:NODESxCOUNT, or the name of a TPU slice such as v4-1024."""
    pattern = r"(?:tpu[- ]?)?(.+?)(?::(?:([0-9]{1,9})x)?([0-9]{1,9})|-([0-9]{1,9}))?"
    match = re.fullmatch(pattern, text.strip().lower())
    name = match and _ALIASES.get(match[1], match[1])
    if not match or not name or name not in CHIPS or (match[4] and not CHIPS[name].torus):
        raise UserError(
            f"Cannot read the target {text!r}. Write CHIP:COUNT, as in a100-80gb:800, or a TPU slice, "
            f"as in v4-1024. The chips are {', '.join(CHIPS)}."
        )
    chip, islands = CHIPS[name], int(match[2] or 1)
    count = int(match[4]) // _CORES_PER_DEVICE.get(name, 1) if match[4] else int(match[3] or 1)
    require(1 <= islands * count <= MAX_CHIPS, f"A target has from 1 to {MAX_CHIPS} chips.")
    if count > chip.island:
        require(
            not match[2] and count % chip.island == 0,
            f"{name} chips come in {'pods' if chip.torus else 'nodes'} of up to {chip.island}. Give a "
            f"multiple of that, or their number and size, as in {name}:3x{chip.island // 2}.",
        )
        islands, count = count // chip.island, chip.island
    return Target(name, islands, count)
