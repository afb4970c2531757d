# The compression protocol on one GPU: 30M parameters. It reads 82M tokens, so give it that much text.
steps: 5000
batch_size: 32
seq_len: 512
model: {layers: 9, hidden: 512, embed: 512, heads: 8, ffn: 1376, scan: false}
optimizer: {lr: 1e-2, warmup: 200}
eval: {tokens: 131072}
guard: {enabled: false}  # a rollback would hide what a lossy resume costs
