"""From files of text to a token store."""
