"""An asyncio and trio actor runtime for concurrent llama.cpp generation."""
