"""The NanGuard tab in TensorBoard. Nothing here imports torch or Lightning."""
