// Quantizes and dequantizes a table of tensors. quantization.py states the format, and quantizer.py
// the layout of a chunk.

#include <algorithm>

#include "../kernels/lanes.h"
#include "../kernels/quantization.h"

namespace {

enum Mode { FULL = 1, BUFFERS = 2, BOTH = 3, UPDATE = 4 };

// An entry of quantizer.py's table. A test compares the names and their order.
struct BlockLayout {
    int64_t runs, total, shard, row, start, key;
    float* counter;
    int64_t values, scales, first_program;
};

struct Job {
    const BlockLayout* layouts;
    const int64_t* owners;
    void* const* tensors;
    void* buffers;
    char* chunks;
    int64_t tensor_count, chunk_count, width, chunk_bytes, sources;
    float factor;
};

// Where one block of one chunk lies. The offsets count elements.
struct Block {
    int64_t number, full, buffer;
    char* values;
    float* scale;
    int size;
};

template <class Body>
INLINE void each_of_block(int size, Body body) {
    if (size < BLOCK) return each_register<Floats>(0, size, body);
#pragma GCC unroll 4
    for (int64_t i = 0; i < BLOCK; i += LANES<Floats>) body(i, LANES<Floats>);
}

// The bits of quantization.py's magnitude().
INLINE Words magnitude(Floats weight) {
    const Words bits = larger((Words)weight & 0x7F800000, Words{} + 0x3F800000);
    return bits > 0x7E800000 ? Words{} + 0x7E800000 : bits;
}

template <Dtype D, int MODE>
INLINE void quantize(const Block& block, const void* full, const void* buffer, uint32_t seed) {
    alignas(64) float x[BLOCK];
    Words high{};  // as integers, so that a NaN wins
    each_of_block(block.size, [&](int64_t i, int n) ALWAYS {
        Floats value = MODE & BUFFERS ? load<Floats, D>(buffer, block.buffer + i, n) : load<Floats, D>(full, block.full + i, n);
        if (MODE == BOTH) {
            Floats old = load<Floats, D>(full, block.full + i, n);
            value = (Words)value == (Words)old ? Floats{} : (value - old) * (Floats)(0x7F000000 - magnitude(old));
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
        SignedWords q = __builtin_convertvector(root(y), SignedWords);
        Floats low = __builtin_convertvector(q, Floats);
        q = y - low * low > noise * (2 * low + 1) ? q + 1 : q;
        write8<0>(block.values, i, n, (Words)(bits < 0 ? -q : q));
    });
}

template <Dtype D, int MODE>
INLINE void dequantize(const Block& block, void* full, void* buffer, int64_t sources, int64_t stride, float factor) {
    prefetch_quantized(block.values, 0);
    each_of_block(block.size, [&](int64_t i, int n) ALWAYS {
        Floats total = MODE & FULL ? load<Floats, D>(full, block.full + i, n) : load<Floats, D>(buffer, block.buffer + i, n);
        for (int64_t at = 0; at < sources * stride; at += stride) {
            Floats q = __builtin_convertvector(read8<true>(block.values + at, i, n), Floats);
            Floats value = q * (Floats)((Words)q & 0x7FFFFFFF) * block.scale[at / 4];
            if (MODE & UPDATE) value *= (Floats)magnitude(total);
            total = value == 0 ? total : total + value;
        }
        store_nearest<D>(MODE & BUFFERS ? buffer : full, (MODE & BUFFERS ? block.buffer : block.full) + i, n, total * factor);
    });
}

// The threads of the team share the rows of one tensor's shard.
template <Dtype D, int MODE>
void run_shard(const Job job, int64_t tensor, int64_t chunk) {
    const BlockLayout layout = job.layouts[tensor];
    const int64_t owner = job.owners[chunk], count = std::clamp<int64_t>(layout.total - owner * layout.shard, 0, layout.shard);
    const int64_t in_run = layout.shard / layout.row, in_row = (layout.row + BLOCK - 1) / BLOCK;
    const uint32_t seed = hashed(hashed(uint32_t(layout.key + 4 * owner + MODE)) + uint32_t(*layout.counter));
    void* full = MODE & FULL ? job.tensors[tensor] : nullptr;
    char* bytes = job.chunks + chunk * job.chunk_bytes;
#pragma omp for schedule(static) nowait
    for (int64_t row = 0; row < layout.runs * in_run; row++) {
        const int64_t run = row / in_run, begin = row % in_run * layout.row, end = std::min(begin + layout.row, count);
        for (int64_t at = begin, number = row * in_row; at < end; at += BLOCK, number++) {
            const Block block{
                number,
                run * layout.total + owner * layout.shard + at,
                chunk * job.width + layout.start + run * count + at,
                bytes + layout.values + run * layout.shard + at,
                reinterpret_cast<float*>(bytes + layout.scales) + number,
                int(std::min<int64_t>(BLOCK, end - at)),
            };
            if (job.sources < 0) quantize<D, MODE>(block, full, job.buffers, seed);
            else dequantize<D, MODE>(block, full, job.buffers, job.sources, job.chunk_count * job.chunk_bytes, job.factor);
        }
    }
}

template <Dtype D>
void run(const Job& job, int64_t mode, int threads) {
    auto run_one = mode == FULL ? run_shard<D, FULL> : mode == BUFFERS ? run_shard<D, BUFFERS> : run_shard<D, BOTH>;
    if (mode & UPDATE) run_one = run_shard<F32, FULL | UPDATE>;
#pragma omp parallel num_threads(threads) if (job.chunk_count * job.chunk_bytes > 1 << 16)
    for (int64_t chunk = 0; chunk < job.chunk_count; chunk++)
        for (int64_t tensor = 0; tensor < job.tensor_count; tensor++) run_one(job, tensor, chunk);
}

}  // namespace

extern "C" void mars_quantize(const void* layouts, const int64_t* owners, void* const* tensors, void* buffers, char* chunks,
                          int64_t tensor_count, int64_t chunk_count, int64_t width, int64_t chunk_bytes, int64_t sources,
                          int64_t mode, int64_t dtype, int64_t threads, float factor) {
    const Job job{static_cast<const BlockLayout*>(layouts), owners, tensors, buffers, chunks, tensor_count, chunk_count, width, chunk_bytes, sources, factor};
    (dtype == BF16 ? run<BF16> : dtype == F16 ? run<F16> : run<F32>)(job, mode, threads);
}
