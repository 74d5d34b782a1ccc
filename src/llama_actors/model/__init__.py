"""`open_model` and `Model`, with their options and statistics."""
