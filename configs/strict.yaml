# For debugging and CI: halt at the first fault, with its report and a checkpoint.
action: halt
patience: 1
# Routine fp16 overflows are still no faults, but a loss scale of 1 means that scaling no longer helps.
min_loss_scale: 1.0
save_reproductions: 3
