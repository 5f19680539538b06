# For debugging and CI: halt at the first fault, with its report, its batch and its weights.
action: halt
patience: 1
on_bad_samples: skip_step
# An fp16 overflow at a loss scale of 1 is a fault, since scaling no longer helps.
min_loss_scale: 1.0
save_reproductions: 3
