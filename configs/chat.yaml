# Teaches the model at init.path the conversations of `yalm prepare --chat`. One to eight devices.
epochs: 3
batch_size: 8
seq_len: 2048
micro_batch: auto
optimizer: {name: adamw, lr: 2e-5, beta2: 0.95, warmup: 5, weight_decay: 0}
data: {mask_documents: true}
eval: {every: 50, tokens: 262_144}
checkpoint: {every: 100}
