# One GPU or more. 5B tokens.
extends: zero1
steps: 20_000
batch_size: 256
seq_len: 1024
micro_batch: 32
curriculum:
  - {until: 500, batch_size: 64, seq_len: 256}
  - {until: 1500, batch_size: 128, seq_len: 512}
model: {layers: 12, hidden: 768, embed: 768, heads: 12, ffn: 2048, planned_vocab_size: 50304, scan: false, loss_chunk: 4096}
# The rate is extrapolated by rule from a tiny model. `yalm ladder` tunes it on your data.
optimizer: {lr: 2.6e-3, warmup: 1000}
