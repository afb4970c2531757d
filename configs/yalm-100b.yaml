# The shape of Yandex's model, sized for 800 GPUs. 300B tokens.
# The schedule and the mesh are ours: Yandex's code release has no training configuration.
steps: 191_000
batch_size: 1600
seq_len: 1024
micro_batch: 8  # each micro-batch gathers the weights again, over the network
curriculum:
  - {until: 3000, batch_size: 400, seq_len: 256}
  - {until: 10_000, batch_size: 800, seq_len: 512}
model: {layers: 80, hidden: 10240, embed: 2048, heads: 128, ffn: 27308, planned_vocab_size: 128000, remat: full, loss_chunk: 4096}
# The rate is extrapolated by rule from a tiny model. `yalm ladder` tunes it on your data.
optimizer: {lr: 5.2e-4, warmup: 3000}
mesh: {data: -1, fsdp: 40, tensor: 4}
