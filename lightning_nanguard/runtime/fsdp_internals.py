"""The private names of FSDP that we touch. The scenarios in `tests/adapters/lightning/ranks.py` pin them."""

from typing import Any

from torch import nn

from lightning_nanguard.runtime.internals import is_a

PREFIX = "_fsdp_wrapped_module."


def abandon_step(model: nn.Module) -> None:
    """Bring FSDP back to where it is between steps, from anywhere in one, without a collective."""
    for module in model.modules():
        if is_a(module, "FSDPModule"):
            _reset_fully_shard(module)
        elif is_a(module, "FullyShardedDataParallel"):
            _reset_wrapper(module)


def _reset_fully_shard(module: Any) -> None:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or list(filter(None, [state._fsdp_param_group]))
    if not hasattr(module, "reset_iter_state"):  # Older versions of torch lack it.
        state._training_state = idle = type(state._training_state).IDLE
        state._modules_to_run_forward.clear()
        state._state_ctx.iter_forward_root = None
        state._state_ctx.post_backward_final_callback_queued = False
        state._comm_ctx.post_forward_order.clear()
        for group in groups:
            group._training_state = idle
            group.finalize_backward()  # Waits for what is under way.
    elif state._is_root:
        module.reset_iter_state()
    for parameter in (parameter for group in groups for parameter in group.fsdp_params):
        if hasattr(parameter, "_unsharded_param"):
            parameter._unsharded_param.grad = None
    module.reshard()


def _reset_wrapper(wrapper: Any) -> None:
    wrapper.training_state = type(wrapper.training_state).IDLE
    if wrapper._is_root:
        wrapper._post_backward_callback_queued = False
        wrapper._exec_order_data.next_iter()
    if not (handle := wrapper._handle):
        return
    handle._training_state = type(handle._training_state).IDLE
    handle._ran_pre_backward_hook = handle._needs_pre_backward_unshard = handle._prefetched = False
    handle._post_forward_index = None
    flat = handle.flat_param
    if (hook := vars(flat).pop("_post_backward_hook_state", None)) is not None:
        hook[-1].remove()
    flat.grad = None
    vars(flat).pop("_saved_grad_shard", None)
    flat._post_backward_called = False
    handle.reshard(handle.uses_sharded_strategy)
    handle.post_reshard()
