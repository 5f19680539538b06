"""What is done to an optimizer around one of its updates."""

from torch.optim import LBFGS, Optimizer

from lightning_nanguard.runtime import containers, tensors
from lightning_nanguard.runtime.optimizers import parameters_of


class Rewind:
    """Takes back what an optimizer such as LBFGS or SAM does to the weights between the calls of its closure."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._weights = [(w, w.detach().clone()) for w in parameters_of(optimizer) if w.requires_grad]
        # The others change their running averages only after the last call, so a copy of those would be a waste.
        keep = tensors.fresh_copy if isinstance(optimizer, LBFGS) else lambda tensor: tensor
        self._state = {key: containers.map_tensors(entries, keep) for key, entries in optimizer.state.items()}

    def restore(self) -> None:
        for weight, saved in self._weights:
            tensors.overwrite(weight, saved)
        self._optimizer.state.clear()
        self._optimizer.state.update(self._state)
