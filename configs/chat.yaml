# Teaches the model at init.path the conversations of `yalm prepare --chat`. One device or more. 33M tokens.
steps: 500
batch_size: 32
seq_len: 2048
micro_batch: auto
optimizer: {name: adamw, lr: 2e-5, beta2: 0.95, warmup: 20, weight_decay: 0}
data: {mask_documents: true}
eval: {every: 50, tokens: 262_144}
checkpoint: {every: 100}
