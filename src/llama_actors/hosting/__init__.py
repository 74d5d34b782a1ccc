"""Replicas: their life, and the links to their hosts in a thread, a process or a Ray actor."""
