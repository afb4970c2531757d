# For 512 chips: v4-1024. The batches are powers of two, and the run is still 300B tokens.
extends: yalm-100b
steps: 150_000
batch_size: 2048
micro_batch: 2
curriculum:
  - {until: 2400, batch_size: 512, seq_len: 256}
  - {until: 8000, batch_size: 1024, seq_len: 512}
model: {remat: matmuls}
mesh: {data: 1, fsdp: 128, tensor: 4}
optimizer: {lr: 5.9e-4}  # extrapolated likewise, for this batch
