# A small Llama with yalm-125m's schedule. One GPU or more.
extends: yalm-125m
model: {family: llama, kv_heads: 4, ffn: 2432, tied_head: true}
