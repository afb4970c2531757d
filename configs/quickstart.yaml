# A million parameters on the source of your Python's standard library, in minutes on two cores.
steps: 500
precision: fp32  # most CPUs only emulate bf16
batch_size: 16
seq_len: 128
micro_batch: 2  # small enough to stay in a CPU's cache
curriculum:
  - {until: 100, batch_size: 8, seq_len: 32}
  - {until: 300, batch_size: 16, seq_len: 64}
showcase: true
model: {layers: 4, hidden: 128, embed: 96, heads: 4, ffn: 344, scan: false}
cpu_devices: 2  # XLA spreads such small operations poorly over cores
mesh: {data: -1, fsdp: 1}
optimizer: {lr: 2e-2, warmup: 30}
data: {stdlib_chars: 4_000_000, stdlib_vocab: 2048}
eval: {every: 50, tokens: 8192}
checkpoint: {every: 50, probe_tokens: 8192}
