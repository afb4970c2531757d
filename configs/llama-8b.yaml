# Llama 3's 8B shape, for eight nodes: h100:64. 210B tokens.
extends: zero3
steps: 50_000
batch_size: 512
seq_len: 8192
micro_batch: 1
model:
  family: llama
  layers: 32
  hidden: 4096
  heads: 32
  kv_heads: 8
  ffn: 14336
  planned_vocab_size: 128256
  rotary_base: 500_000
  loss_chunk: 4096
# The rate is extrapolated by rule from a tiny model. `yalm ladder` tunes it on your data.
optimizer: {name: adamw, lr: 5e-4, beta2: 0.95, weight_decay: 0.1, warmup: 2000}
