# Continues Qwen3-8B on one node: h100:8. Give its import as init.path. 4.2B tokens.
extends: [continue, zero3]
steps: 4000
batch_size: 256
seq_len: 4096
micro_batch: 1
# The import gives the architecture. It is here too, for a plan that is made before the download.
model:
  family: qwen3
  layers: 36
  hidden: 4096
  heads: 32
  kv_heads: 8
  ffn: 12288
  planned_vocab_size: 151936
  norm_epsilon: 1e-6
  loss_chunk: 4096
optimizer: {lr: 2e-5, weight_decay: 0.1, warmup: 200}
eval: {every: 200}
checkpoint: {every: 200}
