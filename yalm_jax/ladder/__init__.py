"""A ladder of small runs, which tunes the learning rate and forecasts a large run's loss."""
