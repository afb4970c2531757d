# Each row is split by position, and inside attention by head, within ZeRO-3.
# It goes after a model's config, as in: yalm train yalm-1.3b context-parallel
mesh: {data: 1, fsdp: -1, tensor: 1, context: 4, expert: 1}
sharding: {stream: [], state: []}
