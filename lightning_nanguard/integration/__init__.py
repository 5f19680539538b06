"""All that knows Lightning: its loops, checkpoints, loggers and private names, and every patch."""
