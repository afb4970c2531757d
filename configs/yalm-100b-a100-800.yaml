# For a hundred nodes: a100-80gb:800.
extends: yalm-100b
