"""Tensors, batches, random generators and collectives: torch without Lightning."""
