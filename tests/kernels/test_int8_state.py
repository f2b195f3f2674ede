"""state_dtype=torch.int8 in one process."""

import copy
import io
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import PlainMars, params_of, timm_optim
from tensors import feed_rows, weights
from torch.distributed.checkpoint import state_dict as helpers
from torch.profiler import profile

from dist_mars import Mars, _FunctionalMars
from dist_mars.algorithm.precision import master_weight
from dist_mars.algorithm.quantization import dequantize

INT8 = dict(state_dtype=torch.int8)
FIXTURE = Path(__file__).parents[1] / "fixtures" / "v2.pt"
CASES = {
    "adamw": {},
    "adamax": dict(mars_type="adamax", decoupled_weight_decay=False, weight_decay=1e-3),
    "lion": dict(mars_type="lion"),
    "normuon": dict(mars_type="normuon", split_sizes=16, cautious_decay=True, weight_decay=0.1),
    "everything": dict(amsgrad=True, caution=True, maximize=True, max_grad_norm=2.0, gamma=0.1),
}


def distance(ours, theirs):
    ours, theirs = ours.detach().cpu().double(), theirs.detach().cpu().double()
    return (ours - theirs).norm() / theirs.norm()


def movements(optimizer, start):
    return [
        master_weight(p.detach(), optimizer.state[p].get("remainder")).cpu() - origin.detach()
        for p, origin in zip(params_of(optimizer), start)
    ]


def assert_moved_alike(ours, theirs, start, tolerance):
    for a, b in zip(movements(ours, start), movements(theirs, start), strict=True):
        assert distance(a, b) <= tolerance


def state_of(optimizer):
    return optimizer.full_state_dict()["state"]


@pytest.mark.parametrize(
    ("mars_type", "limit"), [("adamw", 3.1), ("lion", 2.07), ("muon", 2.07), ("normuon", 2.07)]
)
def test_bytes_per_parameter(mars_type, limit):
    (entry,) = state_of(Mars(weights([(768, 768)]), mars_type=mars_type, **INT8)).values()
    assert sum(t.untyped_storage().nbytes() for t in entry.values()) <= limit * 768**2


@pytest.mark.parametrize("case", CASES)
def test_weights_and_moments_stay_near_the_fp64_rule(case):
    shapes = [(301, 200), (64, 3, 7, 7), (3, 40000), (40,)]
    ours = feed_rows(Mars(weights(shapes), **CASES[case], **INT8))
    theirs = feed_rows(PlainMars(weights(shapes, torch.float64), **CASES[case]))
    assert_moved_alike(ours, theirs, weights(shapes), 0.1)
    for p, q in zip(params_of(ours), params_of(theirs)):
        values = dequantize(ours.state[p])
        assert ("exp_avg_codes" in values) == (p.dim() > 1)
        for key in values.keys() & theirs.state[q].keys() - {"step"}:
            assert distance(values[key], theirs.state[q][key]) < 0.1, key


def test_it_stays_near_timm():
    shapes = [(301, 200)]
    ours, theirs = Mars(weights(shapes), **INT8), timm_optim().Mars(weights(shapes))
    assert_moved_alike(feed_rows(ours), feed_rows(theirs), weights(shapes), 0.03)


def odd_weights(device, dtype):
    """Whole chunks and a tail, short blocks, an odd row, channels_last, and fp32 state."""
    params = weights([(65, 128), (21, 200), (33, 125), (28, 3, 7, 7), (5,)], dtype, device)
    params[3] = params[3].detach().contiguous(memory_format=torch.channels_last)
    return params


@pytest.mark.parametrize(
    ("case", "dtype"),
    [("everything", torch.float32), ("adamax", torch.float16), ("normuon", torch.bfloat16)],
)
def test_every_kernel_writes_the_same_codes(kernel, case, dtype):
    device, select = kernel
    ours = feed_rows(Mars(odd_weights(device, dtype), **CASES[case], **INT8, **select), 2)
    theirs = feed_rows(Mars(odd_weights("cpu", dtype), **CASES[case], **INT8, foreach=False), 2)
    for a, b in zip(state_of(ours).values(), state_of(theirs).values()):
        assert a.keys() == b.keys()
        for key in a:
            if key.endswith("_codes"):  # other noise would change a third of them
                assert (a[key] == b[key]).float().mean() > 0.99, key
            elif key.endswith("_scales"):
                assert distance(a[key], b[key]) < 1e-3, key
    # Newton-Schulz runs in bf16.
    assert_moved_alike(ours, theirs, odd_weights("cpu", dtype), 0.02 if case == "normuon" else 1e-3)


@settings(max_examples=25)
@given(
    shape=st.lists(st.sampled_from([1, 3, 8, 31, 64, 129]), min_size=1, max_size=2),
    row=st.integers(1, 700),
    order=st.randoms(use_true_random=False),
    case=st.sampled_from(["adamw", "lion", "everything"]),
)
def test_the_order_in_memory_changes_nothing(shape, row, order, case):
    (p,) = weights([(*shape, min(row, 200_000 // torch.Size(shape).numel()))])
    dims = order.sample(range(p.dim()), p.dim())
    permuted = p.detach().permute(dims).clone(memory_format=torch.contiguous_format)
    permuted = permuted.permute(torch.tensor(dims).argsort().tolist())
    start = [p.detach().clone()]
    ours = feed_rows(Mars([permuted], **CASES[case], **INT8, fused=True), 3)
    assert_moved_alike(
        ours, feed_rows(Mars([p], **CASES[case], **INT8, foreach=False), 3), start, 1e-3
    )


def rare_rows(grad, step):
    return grad * (torch.arange(len(grad))[:, None] % 20 == step % 40)


def one_outlier(grad, step):
    grad[:, 5] *= 1e6
    return grad


def zero_blocks(grad, step):
    grad[::2, :128] = 0
    return grad


def every_size(grad, step):
    return grad * torch.logspace(-20, 15, len(grad))[:, None]


def every_size_in_one_block(grad, step):
    return grad * torch.logspace(-20, 15, grad.size(1))


def one_huge_step(grad, step):
    return grad * (1e12 if step == 3 else 1e-3)


@pytest.mark.parametrize("mars_type", ["adamw", "adamax"])
@pytest.mark.parametrize(
    "shaped",
    [rare_rows, one_outlier, zero_blocks, every_size, every_size_in_one_block, one_huge_step],
)
def test_no_update_explodes(shaped, mars_type):
    options = dict(lr=1.0, eps=1e-16, clip_threshold=None, mars_type=mars_type)
    ours, theirs = torch.zeros(40, 200), torch.zeros(40, 200, dtype=torch.float64)
    optimizers = Mars([ours], **options, **INT8), PlainMars([theirs], **options)
    moves = [], []
    for step in range(60):
        grad = shaped(torch.randn(40, 200), step)
        for p, optimizer, seen in zip((ours, theirs), optimizers, moves):
            p.grad, before = grad.to(p.dtype), p.clone()
            optimizer.step()
            seen.append((p - before).abs().max())
        assert max(moves[0]) <= 1.5 * max(moves[1])
    assert (ours[theirs == 0] == 0).all()
    if shaped is not every_size_in_one_block:  # which is more than a block's codes can span
        assert distance(ours, theirs) < 0.3


def test_a_slow_second_moment_still_decays():
    """A step of the widest codes is a fifth, so rounding to nearest would never move them."""
    p = torch.zeros(64, 128)
    optimizer = Mars([p], betas=(0.9, 0.999), gamma=0, clip_threshold=None, **INT8)
    p.grad = torch.logspace(-4, 4, 128).repeat(64, 1)
    expected = p.grad.square() * 0.001 * 0.999**3000
    for _ in range(3001):
        optimizer.step()
        p.grad.zero_()
    ratio = dequantize(optimizer.state[p])["exp_avg_sq"] / expected
    assert ratio.mean().item() == pytest.approx(1, rel=0.05)
    assert ratio.min() > 0.02


def test_a_skipped_step_leaves_codes_and_scales_untouched(kernel):
    device, select = kernel
    (p,) = weights([(32, 128)], device=device)
    optimizer = feed_rows(Mars([p], skip_nonfinite=True, **INT8, **select), 1)
    before = p.detach().clone(), state_of(optimizer)
    p.grad[3, 1] = float("inf")
    optimizer.step()
    torch.testing.assert_close((p, state_of(optimizer)), before, rtol=0, atol=0)


def test_a_nan_that_is_not_skipped_stays_in_sight(kernel):
    device, select = kernel
    (p,) = weights([(32, 128)], device=device)
    optimizer = Mars([p], clip_threshold=None, **INT8, **select)
    p.grad = torch.ones_like(p)
    p.grad[3, 1] = float("nan")
    optimizer.step()
    assert p[3, 1].isnan() and dequantize(optimizer.state[p])["exp_avg"][3, 1].isnan()
    assert p.isnan().sum() == 1


def test_a_fused_step_makes_no_large_temporary():
    optimizer = feed_rows(Mars(weights([(301, 200)]), max_grad_norm=1.0, **INT8), 1)
    with profile(profile_memory=True) as recorded:
        optimizer.step()
    assert 0 < max(event.cpu_memory_usage for event in recorded.events()) < 1000


def reloaded(optimizer, **options):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    second = Mars([p.detach().clone() for p in params_of(optimizer)], **options)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return second


@pytest.mark.parametrize("case", CASES)
def test_a_resume_is_bit_equal(case):
    first = feed_rows(Mars(odd_weights("cpu", torch.bfloat16), **CASES[case], **INT8), 2)
    others = reloaded(first, **INT8), copy.deepcopy(first)
    results = [(params_of(feed_rows(o, 2, 2)), state_of(o)) for o in (first, *others)]
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("other", [None, torch.bfloat16])
def test_state_dtypes_load_into_each_other(other):
    shapes = [(50, 200), (5,)]
    expected = feed_rows(Mars(weights(shapes), amsgrad=True))
    for saved, loaded in (other, torch.int8), (torch.int8, other):
        first = feed_rows(Mars(weights(shapes), amsgrad=True, state_dtype=saved), 5)
        second = feed_rows(reloaded(first, state_dtype=loaded), 4, 5)
        assert ("exp_avg" in state_of(second)[0]) == (loaded != torch.int8)
        assert_moved_alike(second, expected, weights(shapes), 0.03)


def test_adamw_and_a_change_of_rule_go_on_in_8_bits():
    shapes = [(50, 200)]
    adamw = feed_rows(torch.optim.AdamW(weights(shapes)), 3)
    both = reloaded(adamw, gamma=0.5, **INT8), reloaded(adamw, gamma=0.5)
    for optimizer in both:
        feed_rows(optimizer, 2, 3).param_groups[0]["mars_type"] = "muon"
        feed_rows(optimizer, 2, 5)
    assert_moved_alike(*both, weights(shapes), 0.03)


@pytest.mark.parametrize("option", ["full_state_dict", "cpu_offload"])
@pytest.mark.parametrize(
    ("saved", "loaded"),
    [(torch.bfloat16, torch.int8), (torch.int8, None), (torch.int8, torch.int8)],
)
def test_torchs_helpers_gather_offload_and_convert(saved, loaded, option):
    shapes, options = [(50, 200)], helpers.StateDictOptions(**{option: True})
    model = torch.nn.ParameterList(weights(shapes))
    first, second = (Mars(model.parameters(), state_dtype=dtype) for dtype in (saved, loaded))
    stored = helpers.get_optimizer_state_dict(model, feed_rows(first, 5), options=options)
    helpers.set_optimizer_state_dict(model, second, stored, options=options)
    assert_moved_alike(
        feed_rows(second, 4, 5), feed_rows(Mars(weights(shapes))), weights(shapes), 0.03
    )


def test_the_mark_for_no_last_grad_survives_a_conversion():
    shapes = [(50, 200)]
    adamw = feed_rows(torch.optim.AdamW(weights(shapes)), 3)
    ours, theirs = reloaded(adamw, gamma=0.5), reloaded(adamw, gamma=0.5)
    start = [p.detach().clone() for p in params_of(adamw)]
    ours.param_groups[0]["state_dtype"] = "int8"
    assert_moved_alike(feed_rows(ours, 1, 3), feed_rows(theirs, 1, 3), start, 0.03)


def test_a_large_momentum_survives_a_change_to_adamax():
    p = torch.zeros(64, 64)
    optimizer, p.grad = Mars([p], clip_threshold=None, **INT8), torch.full_like(p, 100.0)
    for mars_type in "adamw", "adamax":
        optimizer.param_groups[0]["mars_type"] = mars_type
        optimizer.step()
    assert distance(p, torch.full_like(p, -6e-3)) < 0.01


def test_exact_mars():
    def run(**options):
        (p,) = weights([(50, 200)])
        optimizer, generator = Mars([p], exact=True, gamma=0.5, **options), torch.manual_seed(0)
        for x in torch.randn(6, 200, 9, generator=generator):
            optimizer.step(lambda x=x: (p @ x).square().mean().backward())
        return optimizer

    assert_moved_alike(run(**INT8), run(), weights([(50, 200)]), 0.03)


class Stepper(torch.nn.Module):
    def __init__(self, params):
        super().__init__()
        self.opt = _FunctionalMars(params, state_dtype=torch.int8)

    def forward(self, gradients: list[torch.Tensor | None]):
        self.opt.step(gradients)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="TorchScript is gone")
def test_scripted():
    ours, theirs = ([p.detach() for p in odd_weights("cpu", torch.float32)] for _ in range(2))
    steppers = torch.jit.script(Stepper(ours)), Stepper(theirs)
    for _ in range(3):
        grads = [torch.randn_like(p) for p in ours]
        for stepper in steppers:
            stepper(grads)
    for p, q, origin in zip(ours, theirs, odd_weights("cpu", torch.float32)):
        assert distance(p - origin, q - origin) < 1e-3


def test_what_cannot_work_is_refused_by_name():
    with pytest.raises(ValueError, match="differentiable"):
        feed_rows(Mars(weights([(64, 64)]), differentiable=True, **INT8))
    for dtype in torch.float64, torch.complex64:
        with pytest.raises(ValueError, match="state_dtype needs fp32, bf16 or fp16 weights"):
            Mars(weights([(64, 64)], dtype), **INT8).state_dict()


@pytest.mark.parametrize("loaded", [None, torch.int8])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda entry: entry.pop("exp_avg_sq_scales"), "lacks exp_avg_sq_scales"),
        (lambda entry: entry.update(last_grad_scales=torch.ones(3)), "last_grad_scales has shape"),
        (
            lambda entry: entry.update(exp_avg_sq_scales=entry["exp_avg_sq_scales"].float()),
            "exp_avg_sq_scales has been cast",
        ),
    ],
)
def test_damaged_state_is_refused(change, message, loaded):
    stored = feed_rows(Mars(weights([(64, 64)]), **INT8), 1).full_state_dict()
    change(stored["state"][0])
    with pytest.raises(ValueError, match=message):
        Mars(weights([(64, 64)]), state_dtype=loaded).load_state_dict(stored)


def fixture_run(case, steps):
    """Never change this: v2.pt was written from it."""
    return feed_rows(Mars(weights([(32, 130), (3,)]), **CASES[case], **INT8), steps)


@pytest.mark.parametrize("case", ["everything", "adamax", "normuon"])
def test_format_version_2_opens_whole(case):
    values, stored = torch.load(FIXTURE, weights_only=True)[case]
    optimizer = Mars(values, **INT8)
    optimizer.load_state_dict(stored)
    torch.testing.assert_close(state_of(optimizer), stored["state"], rtol=0, atol=0)
    groups = optimizer.state_dict()["param_groups"]
    assert [group | {"format_version": 2} for group in groups] == stored["param_groups"]
    assert stored["param_groups"][0]["format_version"] == 2
    assert_moved_alike(
        feed_rows(optimizer, 3, 3), fixture_run(case, 6), weights([(32, 130), (3,)]), 0.02
    )


@pytest.mark.parametrize("mars_type", ["adamw", "adamax"])
def test_a_column_whose_gradient_stops_spares_its_neighbours(kernel, mars_type):
    device, select = kernel
    options, steps = dict(betas=(0.9, 0.2), eps=1e-12, mars_type=mars_type), []
    for extra in dict(state_dtype="torch.int8", **select), {}:
        p = torch.zeros(32, 128, device=device)
        optimizer = Mars([p], **options, **extra)
        torch.manual_seed(0)
        for step in range(16):
            p.grad, before = torch.randn(32, 128).sign().to(device) * 1e-3, p.clone()
            p.grad[:, 0] *= step < 2
            optimizer.step()
        steps.append((p - before)[:, 1:])
    assert (steps[0] - steps[1]).norm() < 0.3 * steps[1].norm()
