"""Backoff n-gram models. Nothing here imports PyTorch."""
