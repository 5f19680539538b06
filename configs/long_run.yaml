# For runs of days that nobody watches: ride out more, and catch a divergence while it is still finite.
patience: 20
max_fault_rate: 0.25
fault_window: 1000
rollback_on_spike: true
max_rollbacks: 5
rollback_reset_steps: 5000
snapshot_every_n_steps: 500
diagnosis_timeout: 120
save_reproductions: 3
