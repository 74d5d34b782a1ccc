"""All that touches the native module: loading, sizing, devices, tokenizing, RPC and the backends."""
