"""Computed prefixes, in three tiers: the context's slots, RAM and disk."""
