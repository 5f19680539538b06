"""Measuring: what a step did to the loss, gradients, buffers and loss scale."""
