# A smoke test: seconds on a CPU, and it divides over 8 devices along any axis.
steps: 40
batch_size: 16
seq_len: 64
curriculum:
  - {until: 15, batch_size: 8, seq_len: 32}
model: {layers: 2, hidden: 64, embed: 32, heads: 8, ffn: 176}
optimizer: {lr: 2e-2, warmup: 5}
data: {stdlib_chars: 400_000}
thermometers: {every: 1}
eval: {every: 10, tokens: 2048}
checkpoint: {every: 10, probe_tokens: 2048}
