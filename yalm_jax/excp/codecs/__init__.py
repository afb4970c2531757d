"""The codecs, which turn a weight and its moments into records."""
