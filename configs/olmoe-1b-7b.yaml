# OLMoE-1B-7B's shape, for one node: h100:8. A token meets 1.3B of its 6.9B parameters. 42B tokens.
extends: zero3
steps: 10_000
batch_size: 1024
seq_len: 4096
micro_batch: 4
mesh: {expert: 2}
model:
  family: olmoe
  layers: 16
  hidden: 2048
  heads: 16
  experts: 64
  active_experts: 8
  expert_ffn: 1024
  planned_vocab_size: 50304
  loss_chunk: 4096
# The rate is extrapolated by rule from a tiny model. `yalm ladder` tunes it on your data.
optimizer: {name: adamw, lr: 1.2e-3, beta2: 0.95, weight_decay: 0.1, warmup: 1000}
