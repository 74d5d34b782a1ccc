"""Seeded fault runs: a mix of everything, and three drills of one fault each. See docs/soak.md."""
