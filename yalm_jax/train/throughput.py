"""The nominal speed of accelerators, against which MFU is measured."""

# Dense bf16 TFLOP/s from the makers' data sheets. The first name found in the device's kind counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5e": 197,
    "TPU v5": 459,
    "TPU v6": 918,
}


def peak_flops(device_kind: str) -> float | None:
    if "MIG" in device_kind:  # an unknown fraction of a card
        return None
    words = f" {device_kind.replace('-', ' ')}"
    for name, tflops in PEAK_TFLOPS.items():
        _, found, after = words.partition(f" {name}")
        if found and not after[:1].isdigit():  # an RTX A1000 is no A100
            return tflops * 1e12
    return None
