from lightning_nanguard.callbacks.base import MonitorCallback


class LossScaleMonitor(MonitorCallback):
    """Logs the AMP loss scale and the steps that the scaler skips. It changes nothing.

    Under ``nanguard/`` it logs ``loss_scale``, ``loss_scale_log2``, ``skip_rate`` and the running totals
    ``skipped_steps``, ``overflows`` and ``faults``. It explains the first overflow in plain words.
    It never waits for the device: it reads a step's numbers during the next.

    Example::

        trainer = Trainer(precision="16-mixed", callbacks=[LossScaleMonitor()])
    """

    _logs_gradients = False
