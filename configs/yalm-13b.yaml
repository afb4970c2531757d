# Sized for 64 GPUs. 197B tokens.
steps: 100_000
batch_size: 1024
seq_len: 2048
micro_batch: 4
curriculum:
  - {until: 2000, batch_size: 256, seq_len: 512}
  - {until: 8000, batch_size: 512, seq_len: 1024}
model: {layers: 40, hidden: 5120, embed: 2048, heads: 40, ffn: 13696, planned_vocab_size: 128000, remat: matmuls, loss_chunk: 4096}
# The rate is extrapolated by rule from a tiny model. `yalm ladder` tunes it on your data.
optimizer: {lr: 8.6e-4, warmup: 2000}
