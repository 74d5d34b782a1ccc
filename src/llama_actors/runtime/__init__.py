"""The model actor, its handle and its spec."""
