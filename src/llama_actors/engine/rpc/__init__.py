"""One model across machines, through llama.cpp's RPC backend."""
