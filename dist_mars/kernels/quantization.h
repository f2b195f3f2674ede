// Converts between 8-bit state and short arrays of floats. quantization.py states the format.
#pragma once

#include <algorithm>

#include "lanes.h"

constexpr int BLOCK = 128;

// What each element of a block adds to the block's noise.
constexpr struct Golden {
    uint32_t at[BLOCK]{};
    constexpr Golden() {
        for (uint32_t i = 0; i < BLOCK; i++) at[i] = i * 0x61C88647;
    }
} GOLDEN;

// Consecutive blocks, few enough for their floats to stay in the L1 cache.
struct Blocks {
    static constexpr int MOST = 4;
    int64_t first, offset;  // the first block's number, and its first element's
    int64_t count, starts[MOST + 1];  // from `offset`
    uint32_t seeds[MOST];  // the noise of each block's first element

    Blocks(int64_t row, int64_t first, int64_t end) : first(first), count(std::min<int64_t>(MOST, end - first)) {
        int64_t in_row = (row + BLOCK - 1) / BLOCK, column = first % in_row * BLOCK;
        offset = first / in_row * row + column;
        starts[0] = 0;
        for (int b = 0; b < count; b++) {
            starts[b + 1] = starts[b] + std::min<int64_t>(BLOCK, row - column);
            column = column + BLOCK < row ? column + BLOCK : 0;
        }
    }

    int size() const { return starts[count]; }
    INLINE Words noise(int b, int64_t i) const {
        return seeds[b] + near<Words>(GOLDEN.at, i - starts[b], LANES<Words>);
    }
};

template <class T>
struct alignas(64) Staged {
    T at[Blocks::MOST * BLOCK];
};

typedef int8_t SignedBytes __attribute__((vector_size(BYTES / 4)));
typedef uint8_t Bytes __attribute__((vector_size(BYTES / 4)));

template <bool SIGNED>
INLINE SignedWords read8(const void* base, int64_t i, int n) {
    Bytes b = near<Bytes>(base, i, n);
#if defined(__AVX512F__)
    return (SignedWords)(SIGNED ? _mm512_maskz_cvtepi8_epi32(0xFFFF, (__m128i)b) : _mm512_maskz_cvtepu8_epi32(0xFFFF, (__m128i)b));
#elif defined(__AVX2__)
    __m128i low = _mm_cvtsi64_si128((int64_t)b);
    return (SignedWords)(SIGNED ? _mm256_cvtepi8_epi32(low) : _mm256_cvtepu8_epi32(low));
#else
    return SIGNED ? __builtin_convertvector((SignedBytes)b, SignedWords) : __builtin_convertvector(b, SignedWords);
#endif
}

// Writes each lane's byte number BYTE.
template <int BYTE>
INLINE void write8(void* base, int64_t i, int n, Words w) {
#if defined(__AVX512F__)
    write(base, i, n, (Bytes)_mm512_maskz_cvtepi32_epi8(0xFFFF, (__m512i)(w >> 8 * BYTE)));
#elif defined(__AVX2__)
    __m256i packed = _mm256_shuffle_epi8((__m256i)w, _mm256_set1_epi32(0x0C080400 + 0x01010101 * BYTE));
    __m128i both = _mm_unpacklo_epi32(_mm256_castsi256_si128(packed), _mm256_extracti128_si256(packed, 1));
    write(base, i, n, (Bytes)_mm_cvtsi128_si64(both));
#else
    write(base, i, n, __builtin_convertvector(w >> 8 * BYTE, Bytes));
#endif
}

INLINE Words larger(Words a, Words b) { return a > b ? a : b; }
INLINE Words smaller(Words a, Words b) { return a < b ? a : b; }

INLINE uint32_t largest(Words w) {
#if defined(__AVX2__)
    __m128i parts[BYTES / 16];
    std::memcpy(parts, &w, BYTES);
    __m128i x = parts[0];
    for (int j = 1; j < BYTES / 16; j++) x = _mm_max_epu32(x, parts[j]);
    x = _mm_max_epu32(x, _mm_shuffle_epi32(x, 0x4E));
    return _mm_cvtsi128_si32(_mm_max_epu32(x, _mm_shuffle_epi32(x, 0xB1)));
#else
    return std::max({w[0], w[1], w[2], w[3]});
#endif
}

template <class To, class From>
INLINE To same_bits(From x) {
    To y;
    std::memcpy(&y, &x, sizeof y);
    return y;
}

// Calls body(i, n) for each register of block `b`. A full block's loop has a known length.
template <class Body>
INLINE void each_register(const Blocks& blocks, int b, Body body) {
    const int64_t start = blocks.starts[b], end = blocks.starts[b + 1];
    if (end - start < BLOCK) return each_register<Floats>(start, end, body);
#pragma GCC unroll 4
    for (int64_t i = 0; i < BLOCK; i += LANES<Floats>) body(start + i, LANES<Floats>);
}

// Prefetches a block's quantized values. Once per block is enough: a cache line fills many registers.
INLINE void prefetch_quantized(const void* quantized, int64_t i) {
    for (int line = 0; line < BLOCK; line += 64) prefetch_ahead(quantized, i + line);
}

INLINE void from_linear(const Blocks& blocks, const void* quantized, const float* scales, float* x) {
    const int64_t offset = blocks.offset;
    for (int b = 0; b < blocks.count; b++) {
        const float scale = scales[blocks.first + b];
        prefetch_quantized(quantized, offset + blocks.starts[b]);
        each_register(blocks, b, [&](int64_t i, int n) ALWAYS {
            write(x, i, n, __builtin_convertvector(read8<true>(quantized, offset + i, n), Floats) * scale);
        });
    }
}

// Quantizes on a linear scale. Rounds stochastically if NOISY, and otherwise to nearest.
template <bool NOISY>
INLINE void to_linear(const Blocks blocks, void* quantized, float* scales, const float* x) {
    const int64_t offset = blocks.offset;
    float inverse[Blocks::MOST];
    for (int b = 0; b < blocks.count; b++) {
        Words high{};  // as integers, so that a NaN wins
        each_register(blocks, b, [&](int64_t i, int n) ALWAYS { high = larger(high, near<Words>(x, i, n) & 0x7FFFFFFF); });
        const float scale = scales[blocks.first + b] = same_bits<float>(largest(high)) * float(1 / 126.99);
        inverse[b] = 65536 / std::max(scale, 0x1p-110f);
    }
    for (int b = 0; b < blocks.count; b++) {
        const float factor = inverse[b];
        each_register(blocks, b, [&](int64_t i, int n) ALWAYS {
            Words fixed = (Words)__builtin_convertvector(near<Floats>(x, i, n) * factor, SignedWords);
            fixed += NOISY ? blocks.noise(b, i) & 0xFFFF : Words{} + 0x8000;
            write8<2>(quantized, offset + i, n, fixed);
        });
    }
}

INLINE void from_log(const Blocks& blocks, const void* quantized, const uint32_t* scales, float* x) {
    const int64_t offset = blocks.offset;
    for (int b = 0; b < blocks.count; b++) {
        const uint32_t top = scales[blocks.first + b] & ~31u, shift = scales[blocks.first + b] & 31;
        prefetch_quantized(quantized, offset + blocks.starts[b]);
        each_register(blocks, b, [&](int64_t i, int n) ALWAYS {
            write(x, i, n, top - ((Words)read8<false>(quantized, offset + i, n) << shift));
        });
    }
}

// Quantizes on a log scale, and leaves the rounded values in `x`.
INLINE void to_log(const Blocks blocks, void* quantized, uint32_t* scales, float* x) {
    const int64_t offset = blocks.offset;
    const Words infinity = Words{} + 0x7F800000;
    for (int b = 0; b < blocks.count; b++) {
        Words highs{}, lows = infinity;
        each_register(blocks, b, [&](int64_t i, int n) ALWAYS {
            Words bits = near<Words>(x, i, n);
            highs = larger(highs, bits);
            lows = smaller(lows, n == LANES<Words> ? bits : (lane_numbers() < uint32_t(n) ? bits : infinity));
        });
        const uint32_t high = std::min(largest(highs), 0x7F800000u), span = std::min(high - ~largest(~lows), 1u << 29);
        const int shift = std::clamp((same_bits<int>(float(span + (span >> 6))) >> 23) - 134, 8, 21);
        scales[blocks.first + b] = (((high >> shift) + 1) << shift) + shift;
    }
    for (int b = 0; b < blocks.count; b++) {
        const uint32_t shift = scales[blocks.first + b] & 31, top = scales[blocks.first + b] >> shift;
        each_register(blocks, b, [&](int64_t i, int n) ALWAYS {
            Words bits = smaller(near<Words>(x, i, n), infinity) + (blocks.noise(b, i) >> (32 - shift));
            Words level = smaller(top - (bits >> shift), Words{} + 255);
            write8<0>(quantized, offset + i, n, level);
            write(x, i, n, (top - level) << shift);
        });
    }
}

// Raises the second moment to its floor. See second_moment_floor in quantization.py.
INLINE void apply_floor(int size, float* v, const float* m, float floor, bool is_square) {
    each_register<Floats>(0, size, [&](int64_t i, int n) ALWAYS {
        Floats x = (Floats)(near<Words>(m, i, n) & 0x7FFFFFFF);
        // As integers, so that a NaN wins.
        write(v, i, n, larger(near<Words>(v, i, n), (Words)(is_square ? floor * x * x : floor * x)));
    });
}

// Returns the unit that the first moment is stored in: a power of two near the root of `v`, or near `v` itself.
INLINE Words unit_bits(Words v, bool is_square) {
    return ((v >> (Words{} + is_square)) + (is_square ? 0x1FC00000 : 0x800000)) & 0x7F800000;
}

// Multiplies the stored first moment by its unit. `v` is null where there is no second moment.
INLINE void from_stored_moment(int size, float* m, const float* v, bool is_square) {
    each_register<Floats>(0, size, [&](int64_t i, int n) ALWAYS {
        Floats x = near<Floats>(m, i, n);
        write(m, i, n, x * (Floats)(v ? unit_bits(near<Words>(v, i, n), is_square) : (Words)x & 0x7FFFFFFF));
    });
}

INLINE void to_stored_moment(int size, float* m, const float* v, bool is_square) {
    each_register<Floats>(0, size, [&](int64_t i, int n) ALWAYS {
        Words x = near<Words>(m, i, n);
        if (v) write(m, i, n, (Floats)x * (Floats)(0x7F000000 - unit_bits(near<Words>(v, i, n), is_square)));
        else write(m, i, n, (Words)root((Floats)(x & 0x7FFFFFFF)) | (x & 0x80000000));
    });
}
