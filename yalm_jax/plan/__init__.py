"""`yalm plan`: predicts a run's memory, speed and storage on a cluster, without that cluster."""
