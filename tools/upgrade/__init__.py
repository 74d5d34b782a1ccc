"""Tries another llama.cpp, and reports what it would change. docs/upgrading.md is the manual.

It needs only the standard library, because it has to work when the package cannot be built.
"""
