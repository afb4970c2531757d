# Continues the model at init.path, which gives the architecture. One device or more. 262M tokens.
steps: 1000
batch_size: 256
seq_len: 1024
micro_batch: auto
optimizer: {name: adamw, lr: 1e-4, beta2: 0.95, warmup: 50}
eval: {every: 100}
checkpoint: {every: 100}
