// The 8-bit code on the wire, for a table of tensors. algorithm/wire.py states the code, and
// kernels/wire.py the slots.

#include <algorithm>

#include "../kernels/lanes.h"
#include "../kernels/quantization.h"

namespace {

enum Mode { WHOLES = 1, ROWS = 2, BOTH = 3 };

// A row of wire.py's table. A test compares the names and their order.
struct Cut {
    int64_t runs, total, per, line, start, key;
    float* step;
    int64_t codes, scales, first_chunk;
};

struct Job {
    const Cut* cuts;
    const int64_t* owners;
    void* const* wholes;
    void* rows;
    char* slots;
    int64_t tensors, slot_count, width, slot_bytes, sources;
    float factor;
};

// Where one block of one slot lies. The offsets count elements.
struct Block {
    int64_t number, whole, row;
    char* codes;
    float* scale;
    int size;
};

template <class Body>
INLINE void each_of_block(int size, Body body) {
    if (size < BLOCK) return each_register<Floats>(0, size, body);
#pragma GCC unroll 4
    for (int64_t i = 0; i < BLOCK; i += LANES<Floats>) body(i, LANES<Floats>);
}

template <Dtype D>
INLINE void store_value(void* base, int64_t i, int n, Floats x) {
    if constexpr (D == F16) write16(base, i, n, to_f16(x) << 16);
    else store_nearest<D>(base, i, n, x);
}

template <Dtype D, int MODE>
INLINE void encode(const Block& block, const void* whole, const void* row, uint32_t seed) {
    alignas(64) float x[BLOCK];
    Words high{};  // as integers, so that a NaN wins
    each_of_block(block.size, [&](int64_t i, int n) ALWAYS {
        Floats value = MODE & ROWS ? load<Floats, D>(row, block.row + i, n) : load<Floats, D>(whole, block.whole + i, n);
        if (MODE == BOTH) {
            Floats old = load<Floats, D>(whole, block.whole + i, n);
            value = (Words)value == (Words)old ? Floats{} : value - old;
        }
        write(x, i, LANES<Floats>, value);
        high = larger(high, (Words)value & 0x7FFFFFFF);
    });
    const float scale = *block.scale = std::max(same_bits<float>(largest(high)) * float(1 / 16128.9), 0x1p-120f);
    const float inverse = 1 / scale;
    Words keys = lane_numbers() + uint32_t(seed + block.number * BLOCK);
    each_of_block(block.size, [&](int64_t i, int n) ALWAYS {
        SignedWords bits = near<SignedWords>(x, i, LANES<Floats>);
        Floats noise = __builtin_convertvector((SignedWords)(hashed(keys) >> 8), Floats) * 0x1p-24f;
        keys += LANES<Words>;
        Floats y = (Floats)(bits & 0x7FFFFFFF) * inverse;
        SignedWords code = __builtin_convertvector(root(y), SignedWords);
        Floats low = __builtin_convertvector(code, Floats);
        code = y - low * low > noise * (2 * low + 1) ? code + 1 : code;
        write8<0>(block.codes, i, n, (Words)(bits < 0 ? -code : code));
    });
}

template <Dtype D, int MODE>
INLINE void decode(const Block& block, void* whole, void* row, int64_t sources, int64_t stride, float factor) {
    prefetch_codes(block.codes, 0);
    each_of_block(block.size, [&](int64_t i, int n) ALWAYS {
        Floats total = MODE & WHOLES ? load<Floats, D>(whole, block.whole + i, n) : load<Floats, D>(row, block.row + i, n);
        for (int64_t at = 0; at < sources * stride; at += stride) {
            Floats code = __builtin_convertvector(read8<true>(block.codes + at, i, n), Floats);
            Floats value = code * (Floats)((Words)code & 0x7FFFFFFF) * block.scale[at / 4];
            total = value == 0 ? total : total + value;
        }
        store_value<D>(MODE & ROWS ? row : whole, (MODE & ROWS ? block.row : block.whole) + i, n, total * factor);
    });
}

// The threads of the team share the lines of one tensor's shard.
template <Dtype D, int MODE>
void run_shard(const Job job, int64_t tensor, int64_t slot) {
    const Cut cut = job.cuts[tensor];
    const int64_t owner = job.owners[slot], count = std::clamp<int64_t>(cut.total - owner * cut.per, 0, cut.per);
    const int64_t in_run = cut.per / cut.line, in_line = (cut.line + BLOCK - 1) / BLOCK;
    const uint32_t seed = hashed(hashed(uint32_t(cut.key + 4 * owner + MODE)) + uint32_t(*cut.step));
    void* whole = MODE & WHOLES ? job.wholes[tensor] : nullptr;
    char* bytes = job.slots + slot * job.slot_bytes;
#pragma omp for schedule(static) nowait
    for (int64_t line = 0; line < cut.runs * in_run; line++) {
        const int64_t run = line / in_run, begin = line % in_run * cut.line, end = std::min(begin + cut.line, count);
        for (int64_t at = begin, number = line * in_line; at < end; at += BLOCK, number++) {
            const Block block{
                number,
                run * cut.total + owner * cut.per + at,
                slot * job.width + cut.start + run * count + at,
                bytes + cut.codes + run * cut.per + at,
                reinterpret_cast<float*>(bytes + cut.scales) + number,
                int(std::min<int64_t>(BLOCK, end - at)),
            };
            if (job.sources < 0) encode<D, MODE>(block, whole, job.rows, seed);
            else decode<D, MODE>(block, whole, job.rows, job.sources, job.slot_count * job.slot_bytes, job.factor);
        }
    }
}

template <Dtype D>
void run(const Job& job, int64_t mode, int threads) {
    auto run_one = mode == WHOLES ? run_shard<D, WHOLES> : mode == ROWS ? run_shard<D, ROWS> : run_shard<D, BOTH>;
#pragma omp parallel num_threads(threads) if (job.slot_count * job.slot_bytes > 1 << 16)
    for (int64_t slot = 0; slot < job.slot_count; slot++)
        for (int64_t tensor = 0; tensor < job.tensors; tensor++) run_one(job, tensor, slot);
}

}  // namespace

extern "C" void mars_wire(const void* cuts, const int64_t* owners, void* const* wholes, void* rows, char* slots,
                          int64_t tensors, int64_t slot_count, int64_t width, int64_t slot_bytes, int64_t sources,
                          int64_t mode, int64_t dtype, int64_t threads, float factor) {
    const Job job{static_cast<const Cut*>(cuts), owners, wholes, rows, slots, tensors, slot_count, width, slot_bytes, sources, factor};
    (dtype == BF16 ? run<BF16> : dtype == F16 ? run<F16> : run<F32>)(job, mode, threads);
}
