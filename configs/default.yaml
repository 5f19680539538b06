# Every key, at its default. Load it with NanGuardCallback.from_yaml("configs/default.yaml").

# What to do about persistent faults: rollback, halt (keeps no snapshots) or warn (never skips or intervenes).
action: rollback

# Faults are persistent when this many come in a row,
patience: 10
# or when more than max_fault_rate * fault_window of the last fault_window steps are faults,
max_fault_rate: 0.5
fault_window: 100
# or when the AMP loss scale sinks to this. It is never let fall lower.
min_loss_scale: 1.0e-4
# Whether a finite climb of the loss or gradient norm by orders of magnitude is persistent too. Otherwise it warns.
rollback_on_spike: false

# Halt after this many rollbacks.
max_rollbacks: 3
# Each rollback from the second on multiplies the learning rate by this.
rollback_lr_factor: 0.5
# This many applied steps after a rollback lift the cut and reset the count.
rollback_reset_steps: 1000

# Applied steps between snapshots.
snapshot_every_n_steps: 100
# Host memory for snapshots, per process. null is a quarter of what is available, shared by the node's ranks.
max_snapshot_gb: null

# Step schedulers wait on faults. This makes them wait on routine fp16 overflows too.
hold_scheduler_on_overflow: false

# Treat an exception as a fault if a replay ties it to a non-finite value.
catch_errors: true

# skip_step drops the whole step. replace puts good samples in place of the guilty ones, and takes it after all.
on_bad_samples: skip_step

# Replay a faulty step to find its cause, for at most this many seconds.
diagnose: true
diagnosis_timeout: 60
# How many incidents also save their batch, RNG state and weights. 0 writes no training data.
save_reproductions: 1
# The folder or fsspec URL for incidents and the halt checkpoint. null is nanguard/ in this run's own folder.
dirpath: null
