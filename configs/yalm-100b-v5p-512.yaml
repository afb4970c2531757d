# For 256 chips: v5p-512.
extends: yalm-100b-v4-1024
micro_batch: 4
mesh: {fsdp: 128, tensor: 2}
