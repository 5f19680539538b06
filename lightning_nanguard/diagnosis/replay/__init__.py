"""Running a step again without leaving a trace."""
