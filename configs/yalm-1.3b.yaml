# One 80 GB GPU or more. 29B tokens.
extends: zero1
steps: 30_000
batch_size: 512
seq_len: 2048
micro_batch: 4
curriculum:
  - {until: 1000, batch_size: 128, seq_len: 512}
  - {until: 3000, batch_size: 256, seq_len: 1024}
model: {layers: 24, hidden: 2048, embed: 2048, heads: 16, ffn: 5504, planned_vocab_size: 50304, scan: false, loss_chunk: 8192}
# The rate is extrapolated by rule from a tiny model. `yalm ladder` tunes it on your data.
optimizer: {lr: 1.8e-3, warmup: 2000}
