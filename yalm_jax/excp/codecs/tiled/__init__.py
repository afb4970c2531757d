"""The codecs `resume` and `archive`, which code matrices tile by tile."""
