# Tensor parallelism, with the residual stream split by position, inside ZeRO-3.
# It goes after a model's config, as in: yalm train yalm-1.3b tensor-sequence
mesh: {data: 1, fsdp: -1, tensor: 4, context: 1, expert: 1}
sharding: {stream: [tensor], state: []}
