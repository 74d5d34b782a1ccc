"""Pools of workers that embed and rerank texts."""
