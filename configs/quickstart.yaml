# A million parameters on the source of your Python's standard library, in minutes on two cores.
steps: 1000
precision: fp32  # most CPUs only emulate bf16
batch_size: 16
seq_len: 128
curriculum:
  - {until: 150, batch_size: 8, seq_len: 32}
  - {until: 400, batch_size: 16, seq_len: 64}
showcase: true
model: {layers: 4, hidden: 128, embed: 96, heads: 4, ffn: 344, scan: false, loss_chunk: 512}
optimizer: {lr: 1e-2, warmup: 50}
data: {stdlib_chars: 6_000_000, stdlib_vocab: 2048}
eval: {every: 100, tokens: 16384}
checkpoint: {every: 100}
