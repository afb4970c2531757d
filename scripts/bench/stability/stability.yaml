# The model of rescue.py and claims.py: 0.19M parameters, half a minute a run on one core.
steps: 600
precision: fp32
batch_size: 16
seq_len: 64
micro_batch: 8
curriculum:
  - {until: 100, batch_size: 8, seq_len: 32}
model: {layers: 3, hidden: 64, embed: 48, heads: 4, ffn: 176, scan: false}
optimizer: {lr: 2e-2, warmup: 40}
mesh: {data: -1, fsdp: 1}
eval: {every: 100, tokens: 32768}
checkpoint: {every: 50, probe_tokens: 0}
thermometers: {every: 2}
