"""The tensors of a model that define its loss. Snapshots can be compared only with the same ones."""

from torch import nn
from torch.optim import Optimizer

from lightning_nanguard.runtime.optimizers import parameters_of
from lightning_nanguard.runtime.state import TrainingState


def find(state: TrainingState) -> set[int]:
    """The ids of scalar buffers, which may weigh the loss, and of target networks and teachers."""
    trained = {key for optimizer in state.optimizers for key in _trained_by(optimizer)}
    modules = [(_layout(module), set(map(id, module.parameters()))) for module in state.model.modules()]
    learners = {layout for layout, weights in modules if weights & trained}
    copies = {key for layout, weights in modules if layout in learners and not weights & trained for key in weights}
    return copies | {id(buffer) for buffer in state.buffers().values() if buffer.numel() == 1}


def _trained_by(optimizer: Optimizer) -> list[int]:
    """One that keeps state for each weight has none for those that never get a gradient."""
    weights = [weight for weight in parameters_of(optimizer) if weight.requires_grad]
    with_state = [weight for weight in weights if getattr(optimizer, "state", {}).get(weight)]
    return list(map(id, with_state if len(with_state) > 1 else weights))


def _layout(module: nn.Module) -> tuple[object, ...]:
    return tuple((name, weight.shape) for name, weight in module.named_parameters() if not nn.parameter.is_lazy(weight))
