# Qwen3-30B-A3B's shape, for eight nodes: h100:64. A token meets 3.4B of its 30.5B parameters. 210B tokens.
extends: zero3
steps: 50_000
batch_size: 1024
seq_len: 4096
micro_batch: 4
mesh: {expert: 2}
model:
  family: qwen3
  layers: 48
  hidden: 2048
  heads: 32
  kv_heads: 4
  head_size: 128
  experts: 128
  active_experts: 8
  expert_ffn: 768
  planned_vocab_size: 151936
  norm_epsilon: 1e-6
  remat: matmuls
  loss_chunk: 4096
# The rate is extrapolated by rule from a tiny model. `yalm ladder` tunes it on your data.
optimizer: {name: adamw, lr: 9e-4, beta2: 0.95, weight_decay: 0.1, warmup: 2000}
