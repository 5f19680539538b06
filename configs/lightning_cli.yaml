# The guard in LightningCLI's class_path form. With `pip install "jsonargparse[signatures]"`, this runs:
#
#   python -c "from lightning.pytorch.cli import LightningCLI; LightningCLI()" fit --config configs/lightning_cli.yaml
#
seed_everything: 0
model:
  class_path: lightning.pytorch.demos.boring_classes.BoringModel
trainer:
  max_steps: 20
  log_every_n_steps: 5
  callbacks:
    - class_path: lightning_nanguard.NanGuardCallback
      init_args:
        patience: 5
        min_loss_scale: 1e-3
    - class_path: lightning_nanguard.ActivationMonitor
      init_args:
        every_n_steps: 10
    - class_path: lightning_nanguard.KeepInFloat32
      init_args:
        modules: [layer]
