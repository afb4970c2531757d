# The compression protocol on a CPU: 1.0M parameters, about ten minutes a run on one core.
steps: 2500
precision: fp32
batch_size: 16
seq_len: 128
micro_batch: 2
model: {layers: 4, hidden: 128, embed: 96, heads: 4, ffn: 344, scan: false}
optimizer: {lr: 1e-2, warmup: 100}
eval: {tokens: 16384}
guard: {enabled: false}  # a rollback would hide what a lossy resume costs
