# The size at which the benchmarks tune. A small vocabulary leaves most of the FLOPs to the layers, as in a large model.
precision: fp32
steps: 500
batch_size: 16
seq_len: 64
micro_batch: 16
model: {family: llama, layers: 2, hidden: 32, heads: 2, ffn: 96, vocab_size: 512, tied_head: false, scan: false, init_std: 0.04}
optimizer: {warmup: 50, decay: linear, final_lr_fraction: 0.0, beta2: 0.97}
eval: {every: 100000, tokens: 131072}
thermometers: {enabled: false}
# Only the divergence bounds a checkpoint, so that histories can be compared across sizes.
checkpoint: {every: 50, probe_tokens: 8192, max_divergence: 0.003, max_error: 1, max_loss_rise: 0.5}
