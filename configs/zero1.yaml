# ZeRO-1: every device holds the bf16 weights, and a share of the master and the moments.
# It goes after a model's config, as in: yalm train yalm-1.3b zero1
mesh: {data: -1, fsdp: 1, tensor: 1, context: 1, expert: 1}
sharding: {stream: [], state: [data]}
