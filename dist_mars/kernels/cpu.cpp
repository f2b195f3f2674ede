// The fused CPU kernel: update.py's functions for a table of tensors.
// It includes no torch or Python header, so one build serves every release.

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "quantization.h"
#include "lanes.h"

namespace {

enum Kind { ADAMW, LION, ADAMAX, MOMENTUM_ONLY };
enum Phase { MEASURE, COUNT, APPLY, MEASURE_AND_APPLY, WRITE_MOMENTA, MOVE };

// The table entries of tables.py and clip.py. A test compares the names and their order.
struct Operands {
    void *weight, *remainder, *m, *v, *max_v, *last;
    float *step, *m_scales;
    uint32_t *v_scales, *max_v_scales;
    float* last_scales;
    int64_t row, size1, size2, stride0, stride1, stride2;
    int64_t size, span, full_size, offset, run, gap, outer_run, outer_gap, rule, first_chunk;
};
struct Rule {
    double kind, corrected, single_buffer, correct_first_step, caution, cautious_decay, amsgrad, skip_nonfinite;
    double sign, k, grad_share, clip, beta1, beta2, eps, floor, l2, decay, lr;
};
struct Sums {
    double gg, gl, ll, used, scale, agree;
};
struct Partial {
    double gg, gl, ll;  // count uses the first
};

struct Job {
    const Operands* tensors;
    const int64_t* grads;
    const Rule* rules;
    const int64_t* directions;  // of the matrix types, in bf16
    const double* gains;
    Partial* partials;
    Sums* sums;
    int64_t size, chunks, chunk;

    int64_t end_chunk(int64_t i) const { return i + 1 < size ? tensors[i + 1].first_chunk : chunks; }
    bool present(int64_t i) const { return grads[i] != -1; }
    bool active(int64_t i) const { return present(i) && sums[i].used > 0; }
    const void* grad(int64_t i) const { return reinterpret_cast<const void*>(grads[i]); }
    void* direction(int64_t i) const { return reinterpret_cast<void*>(directions[i]); }

    bool takes_part(Phase phase, int64_t i) const {
        if ((phase == WRITE_MOMENTA || phase == MOVE) && directions[i] == -1) return false;
        if (phase == COUNT && !rules[tensors[i].rule].caution) return false;
        return phase == MEASURE || phase == WRITE_MOMENTA ? present(i) : active(i);
    }
};

// The scalars that all of a tensor's elements share in this step.
template <class T>
struct Factors {
    int kind;
    bool corrected, caution, cautious_decay, amsgrad, finite;
    T scale, k, grad_share, clip, l2, beta1, rest1, beta2, rest2, eps, gain, unbias2, decay, lr;
    uint32_t seed;

    Factors(const Operands& tensor, const Rule& r, const Sums& sums)
        : kind(int(r.kind)), corrected(r.corrected), caution(r.caution),
          cautious_decay(r.cautious_decay), amsgrad(r.amsgrad), finite(std::isfinite(sums.gg + sums.scale)),
          scale(sums.scale * r.sign), grad_share(r.grad_share), clip(1), l2(r.l2), beta1(r.beta1), rest1(1 - r.beta1),
          beta2(r.beta2), rest2(1 - r.beta2), eps(r.eps), decay(r.decay), lr(r.lr) {
        double t = double(*tensor.step) + 1;
        bool known = sums.ll != tensor.full_size * 0x1p-200;  // see no_gradient in clip.py
        double b = known && (t > 1 || r.correct_first_step) ? r.k : 0;
        if (!std::isinf(r.clip)) {
            double a = sums.scale * r.sign * (1 + b);
            double excess = (a * a * sums.gg - 2 * a * b * sums.gl + b * b * sums.ll) / (r.clip * r.clip);
            clip = excess < 1 ? 1 : 1 / std::sqrt(excess);
        }
        double mean = caution ? std::max(sums.agree / tensor.full_size, 1e-3) : 1;
        k = b;
        gain = 1 / (1 - std::pow(r.beta1, t)) / mean;
        unbias2 = 1 / (1 - std::pow(r.beta2, t));
        seed = uint32_t(int64_t(t) * 0x61C88647);
    }
};

template <Dtype D>
using Element = std::conditional_t<D == F32, float, uint16_t>;

// Presents a few blocks of a tensor with the weight's strides in the order of the 8-bit state.
template <class E>
class Window {
    const Operands& s;
    const Blocks& blocks;
    E* base;
    Staged<E> copy;

    E& element(int64_t i) const {
        return base[i / s.size2 / s.size1 * s.stride0 + i / s.size2 % s.size1 * s.stride1 + i % s.size2 * s.stride2];
    }

public:
    Window(const Operands& s, const Blocks& blocks, const void* base)
        : s(s), blocks(blocks), base(static_cast<E*>(const_cast<void*>(base))) {
        if (base && s.size2)
            for (int i = 0; i < blocks.size(); i++) copy.at[i] = element(blocks.offset + i);
    }
    E* data() { return !base ? nullptr : s.size2 ? copy.at : base + blocks.offset; }
    void put_back() {
        if (base && s.size2)
            for (int i = 0; i < blocks.size(); i++) element(blocks.offset + i) = copy.at[i];
    }
};

// W, G and S are the types of the weights, the gradients and the moments.
template <Dtype W, Dtype G, Dtype S>
struct Kernel {
    using T = std::conditional_t<W == F64, double, float>;
    using V = std::conditional_t<W == F64, Doubles, Floats>;

    static Partial measure(const Operands s, const void* grad, int64_t begin, int64_t end) {
        Doubles gg[2]{}, gl[2]{}, ll[2]{};
        each_register<V>(begin, end, [&](int64_t i, int n) ALWAYS {
            Doubles g[2], last[2];
            widen(load<V, G>(grad, i, n), g);
            widen(s.last ? load<V, S>(s.last, i, n) : V{}, last);
            for (int h = 0; h < 2; h++) {
                add_product<V>(gg[h], g[h], g[h]);
                add_product<V>(gl[h], g[h], last[h]);
                add_product<V>(ll[h], last[h], last[h]);
            }
        });
        return {total(gg[0] + gg[1]), total(gl[0] + gl[1]), total(ll[0] + ll[1])};
    }

    static INLINE V momentum(const Operands& s, const Factors<T>& f, V p, V g, V& c, int64_t i, int n) {
        c = f.corrected ? (g + f.k * (g - load<V, S>(s.last, i, n))) * f.clip : g * (1 + f.k);
        if (f.l2 != 0) c += f.l2 * p;
        return f.beta1 * load<V, S>(s.m, i, n) + f.rest1 * c;
    }

    static double count(const Operands s, const Factors<T> f, const void* grad, int64_t begin, int64_t end) {
        V agree{};
        each_register<V>(begin, end, [&](int64_t i, int n) ALWAYS {
            V c, g = load<V, G>(grad, i, n) * f.scale;
            V p = f.l2 != 0 ? load_master<V, W>(s.weight, s.remainder, i, n) : V{};
            agree += momentum(s, f, p, g, c, i, n) * g > 0 ? V{} + 1 : V{};
        });
        return total(agree);
    }

    static INLINE V moved(const Factors<T>& f, V p, V u) {
        V decay = p - p == 0 ? f.decay * p : V{};  // an infinite weight stays so
        if (f.cautious_decay) decay = u * p >= 0 ? decay : V{};
        return p - f.lr * (u + decay);
    }

    // Updates elements begin to end. `key` + i is element i's index in the full tensor plus the step's seed.
    static void apply(const Operands& s, const Factors<T>& f, const void* grad, int64_t begin, int64_t end, uint32_t key) {
        // Only a gradient, or a weight through l2, can bring a NaN that rounding would lose.
        bool usual = f.finite && f.kind == ADAMW && f.corrected && !f.caution && !f.cautious_decay && !f.amsgrad && f.l2 == 0;
        (usual ? apply_as<true> : apply_as<false>)(s, f, grad, begin, end, key);
    }

    template <bool USUAL>
    static void apply_as(const Operands& operands, const Factors<T>& factors, const void* grad, int64_t begin, int64_t end, uint32_t key) {
        const Operands s = operands;  // copies, which no store in the loop can change
        Factors<T> f = factors;
        // As compile-time constants, these remove the loop's branches and free their registers.
        if (USUAL) f.kind = ADAMW, f.corrected = true, f.caution = f.cautious_decay = f.amsgrad = false, f.l2 = f.grad_share = 0;
        Words keys = lane_numbers() + uint32_t(key + begin);
        each_register<V>(begin, end, [&](int64_t i, int n) ALWAYS {
            Words noise = hashed(keys);
            keys += LANES<Words>;
            V p = load_master<V, W>(s.weight, s.remainder, i, n);
            V c, g = load<V, G>(grad, i, n) * f.scale;
            V m = momentum(s, f, p, g, c, i, n);
            // Load before any store: buffers often share a page offset, and that aliasing stalls a later load.
            V v = f.kind == ADAMW || f.kind == ADAMAX ? f.beta2 * load<V, S>(s.v, i, n) : V{};
            store<S, USUAL>(s.m, i, n, f.grad_share != 0 ? m - f.grad_share * g : m, noise & 0xFFFF);
            if (f.corrected) store_nearest<S, USUAL>(s.last, i, n, g);
            if (f.kind == MOMENTUM_ONLY) return;
            if (f.caution) m *= m * g > 0 ? V{} + 1 : V{};

            V u;
            if (f.kind == ADAMW) {
                v += f.rest2 * c * c;
                store<S, USUAL>(s.v, i, n, v, noise >> 16);
                if (f.amsgrad) {
                    v = maximum(load<V, S>(s.max_v, i, n), v);
                    store<S>(s.max_v, i, n, v, noise >> 16);
                }
                u = m * f.gain / (root(v * f.unbias2) + f.eps);
            } else if (f.kind == ADAMAX) {
                v = maximum(v, (c < 0 ? -c : c) + f.eps);
                store<S>(s.v, i, n, v, noise >> 16);
                u = m * f.gain / v;
            } else {
                u = m > 0 ? V{} + 1 : (m < 0 ? V{} - 1 : V{});
            }
            store_master<W>(s.weight, s.remainder, i, n, moved(f, p, u));
        });
    }

    static void write_momenta(const Operands s, const Rule& rule, const Factors<T> f, const void* grad, void* out, int64_t begin, int64_t end) {
        const T sign = rule.sign;
        each_register<V>(begin, end, [&](int64_t i, int n) ALWAYS {
            V m = load<V, S>(s.m, i, n);
            if (f.grad_share != 0) m += f.grad_share * (load<V, G>(grad, i, n) * f.scale);
            if (f.caution) m *= (m < 0 ? -sign : sign) * load<V, G>(grad, i, n) > 0 ? V{} + 1 : V{};
            store_nearest<BF16>(out, i, n, converted<Floats>(m));
        });
    }

    static void move(const Operands s, const Factors<T> f, const void* direction, T gain, int64_t begin, int64_t end) {
        each_register<V>(begin, end, [&](int64_t i, int n) ALWAYS {
            V u = converted<V>(load<Floats, BF16>(direction, i, n)) * gain;
            store_master<W>(s.weight, s.remainder, i, n, moved(f, load_master<V, W>(s.weight, s.remainder, i, n), u));
        });
    }

    // Runs a phase on a chunk of 8-bit state, dequantizing a few blocks at a time to fp32.
    static void run_quantized(const Job& job, Phase phase, int64_t i, int64_t chunk) {
        const Operands& s = job.tensors[i];
        const Rule& rule = job.rules[s.rule];
        const Factors<T> f(s, rule, job.sums[i]);
        const int64_t begin = (chunk - s.first_chunk) * job.chunk, end = std::min(begin + job.chunk, s.span);
        Staged<float> m, v, max_v, last;
        Operands t = s;
        t.m = m.at, t.v = s.v ? v.at : nullptr, t.max_v = max_v.at, t.last = s.last ? last.at : nullptr;
        const float* second_moment = static_cast<float*>(t.v);
        Partial& sum = job.partials[chunk];
        for (int64_t first = begin / BLOCK; first < end / BLOCK; first += Blocks::MOST) {
            Blocks blocks(s.row, first, end / BLOCK);
            const int n = blocks.size();
            Window<Element<G>> grad(s, blocks, job.grad(i));
            if (s.last) from_linear(blocks, s.last, s.last_scales, last.at);
            if (phase == MEASURE) {
                Partial part = measure(t, grad.data(), 0, n);
                sum = {sum.gg + part.gg, sum.gl + part.gl, sum.ll + part.ll};
                continue;
            }
            if (s.v) from_log(blocks, s.v, s.v_scales, v.at);
            if (s.max_v) from_log(blocks, s.max_v, s.max_v_scales, max_v.at);
            from_linear(blocks, s.m, s.m_scales, m.at);
            from_stored_moment(n, m.at, second_moment, f.kind == ADAMW);
            if (phase == WRITE_MOMENTA) {
                Window<uint16_t> out(s, blocks, job.direction(i));
                write_momenta(t, rule, f, grad.data(), out.data(), 0, n);
                out.put_back();
                continue;
            }
            Window<Element<W>> weight(s, blocks, s.weight);
            Window<Element<W == BF16 ? BF16 : F32>> remainder(s, blocks, s.remainder);
            t.weight = weight.data(), t.remainder = remainder.data();
            if (phase == COUNT) {
                sum.gg += count(t, f, grad.data(), 0, n);
                continue;
            }
            apply(t, f, grad.data(), 0, n, 0);
            weight.put_back(), remainder.put_back();
            for (int b = 0; b < blocks.count; b++) {
                int64_t at = blocks.offset + blocks.starts[b];
                if (s.run < s.size) at += at / s.run * s.gap + at / s.outer_run * s.outer_gap;
                blocks.seeds[b] = hashed(f.seed + uint32_t(s.offset + at));
            }
            if (s.v) apply_floor(n, v.at, m.at, rule.floor, f.kind == ADAMW);
            if (s.v) to_log(blocks, s.v, s.v_scales, v.at);
            if (s.max_v) to_log(blocks, s.max_v, s.max_v_scales, max_v.at);
            to_stored_moment(n, m.at, second_moment, f.kind == ADAMW);
            to_linear<true>(blocks, s.m, s.m_scales, m.at);
            if (s.last) to_linear<false>(blocks, s.last, s.last_scales, last.at);
        }
    }

    static void run_chunk(const Job& job, Phase phase, int64_t i, int64_t chunk) {
        const Operands& s = job.tensors[i];
        const Rule& rule = job.rules[s.rule];
        if (phase == MEASURE || phase == COUNT) job.partials[chunk] = {};
        if (!job.takes_part(phase, i)) return;
        if constexpr (S == F32)
            if (s.row && phase != MOVE) return run_quantized(job, phase, i, chunk);
        int64_t begin = (chunk - s.first_chunk) * job.chunk, end = std::min(begin + job.chunk, s.size);
        if (phase == MEASURE) {
            job.partials[chunk] = measure(s, job.grad(i), begin, end);
        } else if (phase == COUNT) {
            job.partials[chunk].gg = count(s, {s, rule, job.sums[i]}, job.grad(i), begin, end);
        } else if (phase == WRITE_MOMENTA) {
            write_momenta(s, rule, {s, rule, job.sums[i]}, job.grad(i), job.direction(i), begin, end);
        } else if (phase == MOVE) {
            move(s, {s, rule, job.sums[i]}, job.direction(i), job.gains[i], begin, end);
        } else {
            Factors<T> f(s, rule, job.sums[i]);
            // Only the noise of bf16 state cares where a run of the shard ends.
            for (int64_t stop; begin < end; begin = stop) {
                int64_t runs = begin / s.run, gaps = runs * s.gap + begin / s.outer_run * s.outer_gap;
                stop = S == BF16 ? std::min(end, (runs + 1) * s.run) : end;
                apply(s, f, job.grad(i), begin, stop, f.seed + uint32_t(s.offset + gaps));
            }
        }
    }

    static void finish(const Job& job, Phase phase, int64_t i) {
        Sums& sums = job.sums[i];
        if (phase == APPLY && job.active(i)) *job.tensors[i].step += 1;
        if (phase != MEASURE && phase != COUNT) return;
        Partial all{};
        for (int64_t chunk = job.tensors[i].first_chunk; chunk < job.end_chunk(i); chunk++) {
            const Partial& part = job.partials[chunk];
            all = {all.gg + part.gg, all.gl + part.gl, all.ll + part.ll};
        }
        if (phase == COUNT) sums.agree = all.gg;
        else sums = {all.gg, all.gl, all.ll, double(job.present(i)), 1, 0};
    }

    // Runs a phase on the tensors larger than `size`, sharing their chunks among the threads.
    static void run_together(const Job& job, Phase phase, int64_t size) {
        auto starts_after = [](int64_t chunk, const Operands& s) { return chunk < s.first_chunk; };
#pragma omp for schedule(dynamic, 8)
        for (int64_t chunk = 0; chunk < job.chunks; chunk++) {
            const Operands* s = std::upper_bound(job.tensors, job.tensors + job.size, chunk, starts_after) - 1;
            if (s->size > size) run_chunk(job, phase, s - job.tensors, chunk);
        }
#pragma omp single
        for (int64_t i = 0; i < job.size; i++)
            if (job.tensors[i].size > size) finish(job, phase, i);
    }

    static void run_alone(const Job& job, Phase phase, int64_t i) {
        for (int64_t chunk = job.tensors[i].first_chunk; chunk < job.end_chunk(i); chunk++)
            run_chunk(job, phase, i, chunk);
        finish(job, phase, i);
    }

    static void run(const Job& job, Phase phase, int threads) {
        // A thread that measures a tensor and applies it at once reads it again from its own
        // cache, and waits for nobody. Only tensors that would unbalance the threads are shared.
        int64_t small = 0;
        for (int64_t i = 0; i < job.size; i++) small += job.tensors[i].size;
        small /= 16 * threads;
#pragma omp parallel num_threads(threads) if (small * threads > 2048)
        if (phase == MEASURE_AND_APPLY) {
#pragma omp for schedule(dynamic) nowait
            for (int64_t i = 0; i < job.size; i++) {
                if (job.tensors[i].size > small) continue;
                run_alone(job, MEASURE, i);
                run_alone(job, APPLY, i);
            }
            run_together(job, MEASURE, small);
            run_together(job, APPLY, small);
        } else {
            run_together(job, phase, -1);
        }
    }
};

template <Dtype W>
void run_for_weights(const Job& job, int64_t grad, int64_t state, Phase phase, int threads) {
    if (grad == W && state == BF16) Kernel<W, W, BF16>::run(job, phase, threads);
    else if (grad == W) Kernel<W, W, F32>::run(job, phase, threads);
    else if (state == BF16) Kernel<W, F32, BF16>::run(job, phase, threads);
    else Kernel<W, F32, F32>::run(job, phase, threads);
}

}  // namespace

extern "C" void mars_run(const void* tensors, const int64_t* grads, const void* rules,
                         const int64_t* directions, const double* gains, void* partials, void* sums,
                         int64_t size, int64_t chunks, int64_t chunk, int64_t weight, int64_t grad,
                         int64_t state, int64_t phase, int64_t threads) {
    Job job{static_cast<const Operands*>(tensors), grads, static_cast<const Rule*>(rules), directions, gains,
            static_cast<Partial*>(partials), static_cast<Sums*>(sums), size, chunks, chunk};
    if (weight == F64) Kernel<F64, F64, F64>::run(job, Phase(phase), threads);
    else if (weight == BF16) run_for_weights<BF16>(job, grad, state, Phase(phase), threads);
    else if (weight == F16) run_for_weights<F16>(job, grad, state, Phase(phase), threads);
    else run_for_weights<F32>(job, grad, state, Phase(phase), threads);
}
