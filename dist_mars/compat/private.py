"""Shims over private or release-dependent names of torch. patches.py has what changes torch."""

import operator
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)


def reduce_scatter(output: Tensor, source: Tensor, group: Any) -> Any:
    call = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return call(output, source, group=group, async_op=True)


def all_gather(output: Tensor, source: Tensor, group: Any) -> Any:
    call = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return call(output, source, group=group, async_op=True)


def wait_for_messages(works: list[Any], group: Any) -> None:
    """Waits for gloo sends and receives, with the time-out that the group has now."""
    for work in works:
        work.wait(timeout_of(group, torch.device("cpu")))


def new_group(
    parent: dist.ProcessGroup, ranks: Sequence[int], name: str, device: torch.device
) -> dist.ProcessGroup:
    """Makes a group of those ranks of `parent`. Only they take part.

    dist.new_group needs either the whole world, or members that have made equally many groups.
    """
    c10d: Any = dist.distributed_c10d
    members, world = [dist.get_global_rank(parent, rank) for rank in ranks], c10d.GroupMember.WORLD
    # While the world is bound to a GPU, NCCL would split its communicator, which takes all ranks.
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        group, _ = c10d._new_process_group_helper(
            len(members),
            members.index(dist.get_rank()),
            members,
            dist.Backend(dist.get_backend(parent)),
            c10d._get_default_store(),
            name,
            timeout=timeout_of(parent, device),
            device_id=device if device.type == "cuda" else None,
            group_desc="dist_mars",
        )
    finally:
        world.bound_device_id = bound
    c10d._world.pg_group_ranks[group] = {rank: i for i, rank in enumerate(members)}
    return group


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    options = getattr(group._get_backend(device), "options", None)
    return getattr(options, "_timeout", dist.default_pg_timeout)


def hide_thread_from_profiler() -> None:
    """Stops profiling this thread: a gloo message that outlives its profile corrupts the heap."""
    torch.autograd._enable_record_function(False)


def init_fake_process_group(ranks: int) -> None:
    """Makes this process rank 0 of a group whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)


def not_compiled(function: F) -> F:
    """Acts as torch.compiler.disable, but imports the compiler only at the first call."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def plain_tensors() -> AbstractContextManager:
    """Returns a context in which no subclass's __torch_function__ is called."""
    return torch._C.DisableTorchFunctionSubclass()


@contextmanager
def outside_modes() -> Iterator[None]:
    """Hides our own operations from whatever is tracing, counting or checkpointing the model's."""
    with (
        torch._C.DisableTorchFunction(),
        torch.utils._python_dispatch._disable_current_modes(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
    ):
        yield


def own_parameters(module: torch.nn.Module) -> list[Any]:
    """Returns parameters(recurse=False), in a tenth of the time."""
    return list(module._parameters.values())


def wrapped_module(module: torch.nn.Module) -> torch.nn.Module | None:
    """Returns what `module` wraps, if it comes from torch.compile or checkpoint_wrapper."""
    children = dict(module.named_children())
    return children.get("_orig_mod", children.get("_checkpoint_wrapped_module"))


def leaves(tree: Any) -> list[Any]:
    """Returns all that is inside nested lists, tuples and dicts."""
    return torch.utils._pytree.tree_leaves(tree)


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return torch.utils._pytree.tree_map_only(Tensor, function, tree)


def wrapper_tensor(cls: Any, like: Tensor, inner: Tensor) -> Any:
    """Makes a `cls` without memory, of `like`'s shape and `inner`'s dtype and device."""
    return Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), dtype=inner.dtype, device=inner.device
    )


def is_composite(op: Any) -> bool:
    """Returns whether an ATen operation is written in terms of others."""
    return op._can_decompose()


def has_accumulate_hook(param: Tensor) -> bool:
    return bool(param._post_accumulate_grad_hooks)


def form_check(tensors: Sequence[Any]) -> Callable[..., bool]:
    """Returns a test of whether other tensors have these classes, shapes, strides and dtypes.

    It is the compiler's own check, ten times faster than Python's. It may say no without cause.
    """
    if not all(isinstance(t, Tensor) and t.layout is torch.strided for t in tensors):
        return lambda *others: False
    guards: Any = torch._C._dynamo.guards.TensorGuards  # type: ignore[attr-defined]
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def named_range(name: str) -> AbstractContextManager:
    """Names a range while profiling. record_function alone always costs 20 microseconds."""
    profiling = torch.autograd.profiler._is_profiler_enabled
    return torch.profiler.record_function(name) if profiling else nullcontext()


def is_tracing() -> bool:
    """Returns whether make_fx or jit.trace is recording. They see only torch's operations."""
    proxy = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    pre_dispatch = torch._ops._len_torch_dispatch_stack_pre_dispatch()
    return proxy is not None or pre_dispatch > 0 or torch.jit.is_tracing()


def storage_users(tensor: Tensor) -> tuple[int, int]:
    """Returns an id of `tensor`'s storage, and how many tensors and storages refer to that."""
    storage = tensor.untyped_storage()
    return storage._cdata, torch._C._storage_Use_Count(storage._cdata) - 1  # less `storage`


def version(tensor: Tensor) -> int:
    """Returns how many times `tensor` has been written in place."""
    return tensor._version


def local(tensor: Tensor) -> Tensor:
    """Returns a DTensor's local tensor itself, where to_local() would return a view."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


inside_dtensor = operator.attrgetter("_local_tensor")


def chunk_cat(tensors: list[Tensor], out: Tensor) -> None:
    """Copies chunk r of each tensor's rows into row r of `out`, padded with zeros."""
    torch._chunk_cat(tensors, 0, len(out), out=out)


def dtensor_around(part: Tensor, mesh: Any, placements: Any, like: Tensor) -> Tensor:
    """Makes a DTensor of `like`'s shape whose local tensor is `part` itself, on any device."""
    wrapped = DTensor.from_local(part, mesh, placements, shape=like.shape, stride=like.stride())
    if wrapped.device.type == part.device.type:
        return wrapped
    # from_local moves to the mesh's device, but FSDP2 may have offloaded the weights.
    return DTensor(part, wrapped._spec, requires_grad=False)  # type: ignore


def grouped_mm() -> Any:
    """Returns the operator behind F.grouped_mm, which FlopCounterMode does not count."""
    return torch.ops.aten._grouped_mm


def cpu_multiplies_bf16() -> bool:
    usable = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.enabled
    return bool(usable) and torch.cpu._is_avx512_bf16_supported()


def is_implicit_zero(tensor: Tensor) -> bool:
    """Returns whether it is zeros without memory, as autograd gives for sgn's gradient."""
    return tensor._is_zerotensor()


def is_flattened(param: Tensor) -> bool:
    """Returns whether FSDP1, or DeepSpeed's stage 3, has flattened it."""
    return any(hasattr(param, mark) for mark in ("_fsdp_flattened", "_is_flat_param", "ds_id"))


def pipeline_stage_class() -> type | None:
    """Returns the base class of torch's pipeline stages, or None if nothing has imported it."""
    module = sys.modules.get("torch.distributed.pipelining.stage")
    return module._PipelineStageBase if module else None


def load_hooks(optimizer: torch.optim.Optimizer) -> tuple[list[Any], list[Any]]:
    """Returns the hooks to run before and after load_state_dict."""
    return (
        list(optimizer._optimizer_load_state_dict_pre_hooks.values()),
        list(optimizer._optimizer_load_state_dict_post_hooks.values()),
    )


def overflow_flags(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Returns the flags from which the scaler will update its scale."""
    return list(scaler._found_inf_per_device(optimizer).values())


def scriptable_on_request(cls: C) -> C:
    """Lets torch.jit.script(cls) see the names of the class's module, not only the caller's."""

    # Called on the class it has no argument; on an instance, the instance.
    def prepare(subject: Any = cls) -> Any:
        internal = torch._jit_internal
        names = internal.createResolutionCallbackForClassMethods(cls)
        torch.jit._recursive._compile_and_register_class(cls, names, internal._qualified_name(cls))
        return subject

    cls.__prepare_scriptable__ = prepare  # type: ignore[attr-defined]
    return cls


def register_functional(optimizer: type, functional: type) -> None:
    """Tells torch.distributed.optim which functional class stands for `optimizer`."""
    if not dist.is_available():
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the package scripts classes at import, which warns
        from torch.distributed.optim.utils import register_functional_optim
    register_functional_optim(optimizer, functional)
