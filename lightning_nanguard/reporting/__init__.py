"""Reporting: the loggers, the TensorBoard tab's data and the incident folders."""
