# For runs of days that nobody watches: lose less data before a halt, try more often, and copy the state less often.
max_fault_rate: 0.25
max_rollbacks: 5
snapshot_every_n_steps: 500
diagnosis_timeout: 120
