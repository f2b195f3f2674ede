"""Every use of a private or release-dependent torch name. Each has a test of its effect."""

import operator
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)


def reduce_scatter(output: Tensor, source: Tensor, op: Any, group: Any) -> Any:
    call = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return call(output, source, op, group=group, async_op=True)


def all_gather(output: Tensor, source: Tensor, group: Any) -> Any:
    call = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return call(output, source, group=group, async_op=True)


def wait_for_messages(works: list[Any], group: Any) -> None:
    """Left to itself, a gloo send or receive ignores a time-out that was changed later."""
    for work in works:
        work.wait(timeout_of(group, torch.device("cpu")))


def twin_of(group: dist.ProcessGroup, device: torch.device) -> dist.ProcessGroup:
    """A new group of the same ranks, which only they make, and only once.

    new_group needs either the whole world, or members that have made equally many groups.
    """
    c10d: Any = dist.distributed_c10d
    ranks, world = dist.get_process_group_ranks(group), c10d._get_default_group()
    # While the world is bound to a GPU, NCCL would split its communicator, which takes all ranks.
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        twin, _ = c10d._new_process_group_helper(
            group.size(),
            group.rank(),
            ranks,
            dist.Backend(dist.get_backend(group)),
            c10d._get_default_store(),
            f"{group.group_name}:dist_mars",
            timeout=timeout_of(group, device),
            group_desc="dist_mars_gather",
        )
    finally:
        world.bound_device_id = bound
    c10d._world.pg_group_ranks[twin] = {rank: i for i, rank in enumerate(ranks)}
    return twin


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    options = getattr(group._get_backend(device), "options", None)
    return getattr(options, "_timeout", dist.default_pg_timeout)


def hide_thread_from_profiler() -> None:
    """A gloo send or receive that outlives the profile that saw it start corrupts the heap."""
    torch.autograd._enable_record_function(False)


def init_fake_process_group(ranks: int) -> None:
    """Makes this process rank 0 of a group whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)


def not_compiled(function: F) -> F:
    """Like torch.compiler.disable, without importing the compiler until it is called."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def plain_tensors() -> AbstractContextManager:
    """In here, no subclass's __torch_function__ is called."""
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


def before_collectives(callback: Callable[[], None]) -> AbstractContextManager:
    """In here, `callback` runs before each operation of torch.distributed in this thread."""

    class Mode(torch.utils._python_dispatch.TorchDispatchMode):
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if "c10d" in func.namespace and "wait" not in func.__name__:
                callback()
            return func(*args, **kwargs or {})

    return Mode()


def own_parameters(module: torch.nn.Module) -> list[Any]:
    """As parameters(recurse=False), in a tenth of the time."""
    return list(module._parameters.values())


def replace_parameters(module: torch.nn.Module, wrap: Callable[[dict], Any]) -> Callable[[], None]:
    """Puts a stand-in for the dict in which `module.weight` is looked up. The result undoes it."""
    own = module._parameters
    if not isinstance(own, dict):  # it has one already
        return lambda: None
    vars(module)["_parameters"] = wrap(own)
    return lambda: vars(module).update(_parameters=own)


class _BeforeCall(NamedTuple):
    module: torch.nn.Module
    hook: Callable[[], None]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.hook()
        return self.module._call_impl(*args, **kwargs)

    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of the module has none


def before_call(module: torch.nn.Module, hook: Callable[[], None]) -> Callable[[], None]:
    """A forward pre-hook, unless Module.compile() has its place. The result removes it.

    A real one would be copied, pickled and scripted with the module, and turn off fused paths.
    """
    call = _BeforeCall(module, hook)

    def remove() -> None:
        if module._compiled_call_impl is call:
            vars(module)["_compiled_call_impl"] = None

    if module._compiled_call_impl is None:
        vars(module)["_compiled_call_impl"] = call
    return remove


def wrapped_module(module: torch.nn.Module) -> torch.nn.Module | None:
    """What `module` wraps, if it comes from torch.compile or checkpoint_wrapper."""
    children = dict(module.named_children())
    return children.get("_orig_mod", children.get("_checkpoint_wrapped_module"))


def leaves(tree: Any) -> list[Any]:
    """All that is inside nested lists, tuples and dicts."""
    return torch.utils._pytree.tree_leaves(tree)


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return torch.utils._pytree.tree_map_only(Tensor, function, tree)


def wrapper_tensor(cls: Any, like: Tensor, inner: Tensor) -> Any:
    """A tensor of class `cls` with no memory: `like`'s shape, and `inner`'s dtype and device."""
    return Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), dtype=inner.dtype, device=inner.device
    )


def is_composite(op: Any) -> bool:
    """Whether an ATen operation is written in terms of others."""
    return op._can_decompose()


def support_foreach(cls: type[Tensor]) -> None:
    """Without this, clip_grad_norm_ takes tensors of this class one by one."""
    torch.utils._foreach_utils._foreach_supported_types.append(cls)


def has_accumulate_hook(param: Tensor) -> bool:
    return bool(param._post_accumulate_grad_hooks)


def form_check(tensors: Sequence[Any]) -> Callable[..., bool]:
    """Tells if as many others have the same classes, shapes, strides, dtypes, devices and flags.

    It is the compiler's own check, ten times faster than Python's. It may say no without cause.
    """
    if not all(isinstance(t, Tensor) and t.layout is torch.strided for t in tensors):
        return lambda *others: False
    guards: Any = torch._C._dynamo.guards.TensorGuards  # type: ignore[attr-defined]
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def named_range(name: str) -> AbstractContextManager:
    """torch.profiler.record_function, which costs 20 microseconds even with no profiler on."""
    profiling = torch.autograd.profiler._is_profiler_enabled
    return torch.profiler.record_function(name) if profiling else nullcontext()


def around_compiled(
    before_call: Callable[[Any, Any, Any], None], before_graph: Callable[[Sequence[Any]], None]
) -> bool:
    """Reports each call of what torch.compile returned, before its guards, and each graph's run.

    The first gets a key for the callable, what it wraps, and the arguments. The second gets the
    inputs, also of whatever else is under torch.compiler.disable. torch has no hook for either,
    but both wrappers ask one function what the compiler is to do. Returns whether they still do.
    """
    from torch._dynamo import eval_frame

    ask: Any = getattr(eval_frame, "_callback_from_stance", None)
    if ask is None:
        return False

    def asked(callback: Any) -> Any:
        names = sys._getframe(1).f_locals
        if callback is None:
            before_graph(names.get("args", ()))
        elif "fn" in names:
            before_call(names["self"], names["fn"], (names["args"], names["kwargs"]))
        return ask(callback)

    eval_frame._callback_from_stance = asked
    seen: list[Any] = []
    report, before_graph = before_graph, seen.extend
    torch.compiler.disable(lambda _: None)(ask)
    before_graph = report
    return any(thing is ask for thing in seen)


def before_compiling(callback: Callable[[Any], None]) -> None:
    """torch.compiler.reset() forgets it, so ask again each time that it matters."""
    from torch._dynamo.callback import callback_handler

    if callback not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(callback)


def is_tracing() -> bool:
    """Whether make_fx or torch.jit.trace is recording, which sees only torch's own operations."""
    proxy = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    pre_dispatch = torch._ops._len_torch_dispatch_stack_pre_dispatch()
    return proxy is not None or pre_dispatch > 0 or torch.jit.is_tracing()


def register_dict_class(cls: type, attribute: str) -> None:
    """Lets tree_map and its like look inside a dict subclass, which takes `attribute` second."""
    torch.utils._pytree.register_pytree_node(
        cls,
        lambda tree: (list(tree.values()), (list(tree), getattr(tree, attribute))),
        lambda values, context: cls(zip(context[0], values), context[1]),
    )


def version(tensor: Tensor) -> int:
    """How many times `tensor` has been written in place."""
    return tensor._version


def local(tensor: Tensor) -> Tensor:
    """What this rank holds of `tensor`. Unlike to_local(), it is the tensor inside, not a view."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


inside_dtensor = operator.attrgetter("_local_tensor")


def chunk_cat(tensors: list[Tensor], out: Tensor) -> None:
    """Row r of `out` gets chunk r of each tensor's rows, padded with zeros. One launch."""
    torch._chunk_cat(tensors, 0, len(out), out=out)


def dtensor_around(part: Tensor, mesh: Any, placements: Any, like: Tensor) -> Tensor:
    """A DTensor of `like`'s shape whose local tensor is `part` itself, on whatever device."""
    wrapped = DTensor.from_local(part, mesh, placements, shape=like.shape, stride=like.stride())
    if wrapped.device.type == part.device.type:
        return wrapped
    # from_local moves to the mesh's device, but FSDP2 may have offloaded the weights.
    return DTensor(part, wrapped._spec, requires_grad=False)  # type: ignore


def grouped_mm() -> Any:
    """The operator behind torch.nn.functional.grouped_mm, which FlopCounterMode does not count."""
    return torch.ops.aten._grouped_mm


def cpu_multiplies_bf16() -> bool:
    usable = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.enabled
    return bool(usable) and torch.cpu._is_avx512_bf16_supported()


def is_implicit_zero(tensor: Tensor) -> bool:
    """Autograd gives some gradients, such as that of sgn, as zeros that have no memory."""
    return tensor._is_zerotensor()


def is_flattened(param: Tensor) -> bool:
    """By FSDP1, or by DeepSpeed's stage 3."""
    return any(hasattr(param, mark) for mark in ("_fsdp_flattened", "_is_flat_param", "ds_id"))


def load_hooks(optimizer: torch.optim.Optimizer) -> tuple[list[Any], list[Any]]:
    """The hooks to run before and after load_state_dict."""
    return (
        list(optimizer._optimizer_load_state_dict_pre_hooks.values()),
        list(optimizer._optimizer_load_state_dict_post_hooks.values()),
    )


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
    """Tell torch.distributed.optim which functional class stands for `optimizer`."""
    if not dist.is_available():
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the package scripts classes at import, which warns
        from torch.distributed.optim.utils import register_functional_optim
    register_functional_optim(optimizer, functional)


def after_ddp_backward(callback: Callable[[], None]) -> None:
    """From the last bucket's hook: run `callback` once DDP has written the gradients."""
    engine = torch.autograd.Variable._execution_engine
    # DDP queues its own callback after the hook returns, so ours has to queue itself again.
    engine.queue_callback(lambda: engine.queue_callback(callback))


def fsdp2_modules() -> list[Any]:
    """Every module that fully_shard has been applied to."""
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp import FSDPModule

    return [module for module in _module_state_mapping if isinstance(module, FSDPModule)]


def ddp_buckets_are_final(ddp: DistributedDataParallel) -> bool:
    """DDP rebuilds its buckets once, unless it has to look for unused parameters."""
    return ddp._has_rebuilt_buckets or (ddp.find_unused_parameters and not ddp.static_graph)


def ddp_bucket_bytes(ddp: DistributedDataParallel) -> int | None:
    """The bucket_cap_mb that `ddp` was given, in bytes. 2.14 marks the older names for removal."""
    if config := getattr(ddp, "_bucket_config", None):
        default = config.first_bucket_bytes_cap < config.bucket_bytes_cap
        return None if default else config.bucket_bytes_cap
    return None if ddp.bucket_bytes_cap_default else ddp.bucket_bytes_cap


def ddp_frees_buckets(ddp: DistributedDataParallel) -> bool:
    """Whether it makes them anew in each backward, which torch can from 2.15."""
    return getattr(ddp, "lazy_bucket_allocation", False)


def rebuild_ddp_buckets(ddp: DistributedDataParallel) -> None:
    """What DDP's next forward pass would do. It is a collective."""
    if ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True


def ddp_parameters(ddp: DistributedDataParallel) -> list[Tensor]:
    """The parameters whose gradients pass through `ddp`'s comm hook."""
    return [p for p in ddp._module_parameters if p.requires_grad]


def ddp_bypasses_hook(ddp: DistributedDataParallel) -> bool:
    return bool(ddp._delay_all_reduce_params) or ddp.skip_all_reduce_unused_params


def ddp_reduces_in_python(ddp: DistributedDataParallel) -> bool:
    return ddp._use_python_reducer


def ddp_takes_uneven_inputs(ddp: DistributedDataParallel) -> bool:
    """Whether `ddp` is under a Join that lets ranks go on after another has run out."""
    return ddp._join_config.enable and not ddp._join_config.throw_on_early_termination


def ddp_comm_hook(ddp: DistributedDataParallel) -> str | None:
    """The full name of `ddp`'s comm hook, if it has one."""
    for hook, _ in ddp._comm_hooks:
        return f"{hook.__module__}.{hook.__qualname__}"
    return ddp._get_ddp_logging_data().get("comm_hook") or None  # one written in C++
