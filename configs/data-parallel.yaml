# Every device holds everything. Gradients are summed once a step.
# It goes after a model's config, as in: yalm train yalm-1.3b data-parallel
mesh: {data: -1, fsdp: 1, tensor: 1, context: 1, expert: 1}
sharding: {stream: [], state: []}
