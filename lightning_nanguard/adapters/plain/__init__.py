"""Any loop that is no Lightning Trainer: plain PyTorch, Fabric and Accelerate."""
