"""Loaders, datasets and their samples."""
