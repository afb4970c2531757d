# ZeRO-3 inside each node or slice. Between them, only gradients travel, once a step.
# It goes after a model's config, as in: yalm train yalm-1.3b hybrid
mesh: {data: -1, fsdp: node, tensor: 1, context: 1, expert: 1}
sharding: {stream: [], state: []}
