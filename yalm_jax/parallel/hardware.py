"""The published figures of accelerators, and the names of clusters of them."""

import dataclasses
import math
import re

from yalm_jax.errors import UserError, require

GIB = 1 << 30
MAX_CHIPS = 1 << 16
SIMULATED = "cpu"
"""The target whose devices are parts of this machine's CPU. It has no figures, so it is always compiled."""
GPU_MEMORY_SHARE = 0.9
"""What `yalm train` asks of a GPU. NCCL and the driver need the rest."""


@dataclasses.dataclass(frozen=True)
class Chip:
    """An accelerator, as one JAX device. Speeds are in GB/s, in one direction."""

    kinds: str
    """The words of its `device_kind` in JAX that tell it from others. A bar divides spellings."""
    tflops: float
    """Dense, in bf16."""
    memory_gib: float
    memory_speed: int
    link_speed: int
    """To its neighbours: all of NVLink or of PCIe, or both ways round one ring of a TPU's torus."""
    network_speed: float
    """To other nodes or slices, in a typical cluster."""
    island: int
    """The most devices that those links join: a node, an NVLink rack or a TPU pod."""
    capability: str = ""
    """A GPU's compute capability."""
    torus: int = 0
    """The number of dimensions of a TPU's torus, or 0 for a GPU."""
    host: int = 8
    """The devices of one machine."""

    @property
    def platform(self) -> str:
        return "tpu" if self.torus else "gpu"

    @property
    def flops(self) -> float:
        return self.tflops * 1e12

    @property
    def usable_bytes(self) -> int:
        return int(self.memory_gib * GIB * (1 if self.torus else GPU_MEMORY_SHARE))


HOPPER = "9.0"
CHIPS = {
    "a10g": Chip("A10G", 70, 22.0, 600, 32, 1.5, 8, "8.6"),
    "l4": Chip("L4", 121, 22.0, 300, 32, 1.5, 8, "8.9"),
    "l40s": Chip("L40S", 362, 44.4, 864, 32, 6.25, 8, "8.9"),
    "rtx-pro-6000": Chip("RTX PRO 6000", 504, 95.0, 1597, 64, 6.25, 8, "12.0"),
    "a100-40gb": Chip("A100 SXM4 40GB", 312, 39.4, 1555, 300, 25, 8, "8.0"),
    "a100-80gb": Chip("A100", 312, 79.1, 2039, 300, 25, 8, "8.0"),
    "a100-pcie": Chip("A100 PCIe|A800 PCIe", 312, 79.1, 1935, 32, 6.25, 8, "8.0"),
    "a800": Chip("A800", 312, 79.1, 2039, 200, 25, 8, "8.0"),
    "h20": Chip("H20", 148, 95.0, 4000, 450, 25, 8, HOPPER),
    "h100": Chip("H100", 989, 79.1, 3350, 450, 50, 8, HOPPER),
    "h100-pcie": Chip("H100 PCIe|H800 PCIe", 756, 79.1, 2039, 64, 6.25, 8, HOPPER),
    # The NVLink bridges of an NVL card are optional, and join only two or four.
    "h100-nvl": Chip("H100 NVL", 835, 93.0, 3900, 64, 6.25, 8, HOPPER),
    "h800": Chip("H800", 989, 79.1, 3350, 200, 50, 8, HOPPER),
    "h200": Chip("H200", 989, 139.7, 4800, 450, 50, 8, HOPPER),
    "h200-nvl": Chip("H200 NVL", 835, 139.7, 4800, 64, 6.25, 8, HOPPER),
    "gh200": Chip("GH200", 989, 95.0, 4000, 450, 25, 4, HOPPER),
    "b200": Chip("B200", 2250, 178.3, 7672, 900, 50, 8, "10.0"),
    "gb200": Chip("GB200", 2500, 184.3, 7928, 900, 50, 72, "10.0", host=4),
    "b300": Chip("B300", 2250, 267.6, 7672, 900, 100, 8, "10.3"),
    "gb300": Chip("GB300", 2500, 276.6, 7928, 900, 100, 72, "10.3", host=4),
    "v4": Chip("TPU v4", 275, 30.75, 1200, 90, 6.25, 4096, torus=3, host=4),
    "v5e": Chip("TPU v5 lite|TPU v5e", 197, 15.75, 819, 90, 3.125, 256, torus=2, host=4),
    "v5p": Chip("TPU v5|TPU v5p", 459, 95.0, 2765, 180, 6.25, 6144, torus=3, host=4),
    "v6e": Chip("TPU v6 lite|TPU v6e", 918, 31.25, 1640, 180, 12.5, 256, torus=2, host=4),
    # Half a chip: each of its two cores is a device with its own memory.
    "tpu7x": Chip("TPU7x|TPU7", 2307 / 2, 94.7, 3690, 90, 6.25, 18_432, torus=3),
    "tpu8t": Chip("TPU8t", 996, 215.0, 6400, 360, 50, 9600, torus=3, host=4),
    # Half a chip too. Its pod is no torus, but is planned as one, on TPU7x's network.
    "tpu8i": Chip("TPU8i", 1101 / 2, 143.8, 4300, 180, 6.25, 2304, torus=3),
}
_ALIASES = {"h100-80gb": "h100", "h200-141gb": "h200", "v5litepod": "v5e"} | {
    f"{prefix}{generation}": f"tpu{generation}" for generation in ("7x", "8t", "8i") for prefix in ("", "v")
}
_CORES_PER_DEVICE = {"v4": 2, "v5p": 2}
"""Google's names for slices count cores: a v4-1024 has 512 devices."""


def chip_name(device_kind: str) -> str | None:
    """The key in CHIPS of a JAX device's kind, or None if it is unknown. The most exact match counts."""
    if "MIG" in device_kind or "Max-Q" in device_kind:  # a part of a card, or one with a lower clock
        return None
    words = set(re.split(r"[ -]", device_kind.lower()))
    matches = {
        len(kind.split()): name
        for name, chip in CHIPS.items()
        for kind in chip.kinds.lower().split("|")
        if words.issuperset(kind.split())
    }
    return matches[max(matches)] if matches else None


def peak_flops(device_kind: str) -> float | None:
    """A device's peak FLOP/s in bf16, or None if its kind is unknown."""
    name = chip_name(device_kind)
    return CHIPS[name].flops if name else None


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
    def is_simulated(self) -> bool:
        return self.name == SIMULATED

    @property
    def platform(self) -> str:
        return "cpu" if self.is_simulated else self.chip.platform

    @property
    def size(self) -> int:
        return self.islands * self.island_size

    @property
    def hosts(self) -> int:
        return self.islands * math.ceil(self.island_size / self.chip.host)

    def __str__(self) -> str:
        sliced = self.platform != "gpu" and self.islands > 1
        return f"{self.name}:{self.islands}x{self.island_size}" if sliced else f"{self.name}:{self.size}"


def parse_target(text: str) -> Target:
    """Reads CHIP, CHIP:COUNT, CHIP:NODESxCOUNT, or the name of a TPU slice such as v4-1024."""
    pattern = r"(?:tpu[- ]?)?(.+?)(?::(?:([0-9]{1,9})x)?([0-9]{1,9})|(?<!pro)-([0-9]{1,9}))?"
    match = re.fullmatch(pattern, text.strip().lower())
    name = match and _ALIASES.get(match[1], match[1])
    is_slice = name in CHIPS and CHIPS[name].torus
    if not match or not name or name not in (*CHIPS, SIMULATED) or (match[4] and not is_slice):
        raise UserError(
            f"Cannot read the target {text!r}. Write CHIP:COUNT, as in a100-80gb:800, or a TPU slice, "
            f"as in v4-1024. The chips are {', '.join(CHIPS)}, and cpu for simulated devices."
        )
    islands = int(match[2] or 1)
    count = int(match[4]) // _CORES_PER_DEVICE.get(name, 1) if match[4] else int(match[3] or 1)
    require(1 <= islands * count <= MAX_CHIPS, f"A target has from 1 to {MAX_CHIPS} chips.")
    if (chip := CHIPS.get(name)) and count > chip.island:
        require(
            not match[2] and count % chip.island == 0,
            f"{name} chips come in {'pods' if chip.torus else 'nodes'} of up to {chip.island}. Give a "
            f"multiple of that, or their number and size, as in {name}:3x{chip.island // 2}.",
        )
        islands, count = count // chip.island, chip.island
    return Target(name, islands, count)
