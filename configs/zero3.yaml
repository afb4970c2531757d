# ZeRO-3: everything is split, and weights are gathered a layer at a time.
# It goes after a model's config, as in: yalm train yalm-1.3b zero3
mesh: {data: 1, fsdp: -1, tensor: 1, context: 1, expert: 1}
sharding: {stream: [], state: []}
