# For one node: a100-80gb:8.
extends: yalm-1.3b
