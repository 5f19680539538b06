# Every key, at its default. Load it with NanGuardCallback.from_yaml("configs/default.yaml").

# rollback, halt (in place of a rollback, and at `patience`) or warn (only reports).
action: rollback

# After this many steps in a row with a fault or a non-finite loss, ask whether the weights are to blame.
patience: 10
# Halt once over this share of the last fault_window steps was skipped or replaced.
max_fault_rate: 0.5
fault_window: 1000
# The loss scale is clamped to this minimum, at which an overflow is a fault.
min_loss_scale: 1.0e-4
# true skips outsized gradients, and rolls back a run that has looked lost for 75 steps.
# null does so only once the run has been rolled back, and false never does.
rollback_on_spike: null

# Halt after this many rollbacks.
max_rollbacks: 3
# A rollback multiplies the learning rate by this, unless the trouble was a one-off.
rollback_lr_factor: 0.1
# This many applied steps without a rollback double a cut rate, and reset the count of rollbacks.
rollback_reset_steps: 1000

# Applied steps between snapshots. null is 100, or as many more as keep them within 0.5% of the run's time.
snapshot_every_n_steps: null
# Host memory for snapshots, per process. null is a quarter of what is available, and 0 keeps none.
max_snapshot_gb: null

# Step schedulers wait on faults. This makes them wait on fp16 overflows too.
hold_scheduler_on_overflow: false

# Treat an exception as a fault if a replay ties it to a non-finite value.
catch_errors: true

# replace puts good samples in place of the bad ones, and takes the step after all. auto does so from the fifth
# such step in 100 on. skip_step never does, and leaves validation's means alone.
on_bad_samples: auto

# Replay a faulty step to find its cause, for at most this many seconds.
diagnose: true
diagnosis_timeout: 60
# How many incidents also save their batch and weights in their folder. null saves one beside the checkpoints.
save_reproductions: null
# The folder or fsspec URL for incidents. null is nanguard/ in this run's own folder.
dirpath: null
