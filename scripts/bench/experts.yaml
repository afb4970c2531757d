# A small vocabulary and short rows leave the feed-forwards the share of the FLOPs that they have in a large model.
precision: fp32
batch_size: 32
seq_len: 64
micro_batch: 32
model: {family: llama, layers: 3, vocab_size: 512, tied_head: true, scan: false}
optimizer: {name: adamw, decay: linear, final_lr_fraction: 0.0, weight_decay: 0.1}
eval: {every: 100000, tokens: 2048}
checkpoint: {codec: lossless, every: 100000}
guard: {enabled: false}
