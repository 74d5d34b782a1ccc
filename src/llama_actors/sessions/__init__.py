"""Named conversations. The transcript is the truth, and KV state only a cache of it."""
