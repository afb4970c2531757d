"""What a configuration would need on a cluster that is not there."""
