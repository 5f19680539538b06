from lightning_nanguard.callbacks.base import MonitorCallback


class GradientMonitor(MonitorCallback):
    """Logs the norms of the gradients and which of them are not finite. It changes nothing.

    Every logger gets ``nanguard/grad_norm``, unscaled and before clipping, and ``nanguard/nonfinite_parameters``.
    TensorBoard also gets ``nanguard_grad_norm/<block>``, ``nanguard_nonfinite/<parameter>`` and the NanGuard tab.
    It never waits for the device: it reads a step's numbers during the next.

    Example::

        trainer = Trainer(callbacks=[GradientMonitor()])
    """

    _logs_gradients = True
