// One SIMD register of numbers, and how it is read from and written to each storage type.
// Uses the vector extensions of GCC and clang, so one source serves every instruction set.
// precision.py states the bit formats.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define ALWAYS __attribute__((always_inline))
#define INLINE inline ALWAYS

#if defined(__AVX512F__)
constexpr int BYTES = 64;
#elif defined(__AVX2__)
constexpr int BYTES = 32;
#else
constexpr int BYTES = 16;
#endif

enum Dtype { F32, F64, BF16, F16, INT8 };

typedef float Floats __attribute__((vector_size(BYTES)));
typedef double Doubles __attribute__((vector_size(BYTES)));
typedef uint32_t Words __attribute__((vector_size(BYTES)));
typedef int32_t SignedWords __attribute__((vector_size(BYTES)));
typedef uint16_t Halves __attribute__((vector_size(BYTES / 2)));

template <class V>
constexpr int LANES = sizeof(V) / sizeof(V{}[0]);

INLINE Words lane_numbers() {
    Words x;
    for (int j = 0; j < LANES<Words>; j++) x[j] = j;
    return x;
}

// Calls body(i, n) for each register from `begin` to `end`. Only the last has fewer lanes, `n`.
template <class V, class Body>
INLINE void each_register(int64_t begin, int64_t end, Body body) {
    int64_t i = begin;
    for (; i + LANES<V> <= end; i += LANES<V>) body(i, LANES<V>);
    if (i < end) body(i, int(end - i));
}

// Loads without prefetching. The lanes from `n` on read as zero. memcpy asks for no alignment, and
// becomes one instruction where `n` is a constant.
template <class V>
INLINE V near(const void* base, int64_t i, int n) {
    V v{};
    std::memcpy(&v, static_cast<const char*>(base) + i * sizeof(v[0]), n * sizeof(v[0]));
    return v;
}

INLINE void prefetch_ahead(const void* base, int64_t byte) { __builtin_prefetch(static_cast<const char*>(base) + byte + 2048); }

template <class V>
INLINE V read(const void* base, int64_t i, int n) {
    prefetch_ahead(base, i * sizeof(V{}[0]));
    return near<V>(base, i, n);
}

template <class V>
INLINE void write(void* base, int64_t i, int n, V v) {
    std::memcpy(static_cast<char*>(base) + i * sizeof(v[0]), &v, n * sizeof(v[0]));
}

// Loads 16 bits into each lane's high half. Intrinsics here and in write16, because GCC's own
// conversions take two or three times the instructions.
INLINE Words read16(const void* base, int64_t i, int n) {
    Halves h = read<Halves>(base, i, n);
#if defined(__AVX512F__)
    return (Words)_mm512_maskz_cvtepu16_epi32(0xFFFF, (__m256i)h) << 16;  // unmasked, GCC 12 warns
#elif defined(__AVX2__)
    const Words places = lane_numbers() * 0x02020000 + 0x01008080;
    return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)h), (__m256i)places);
#else
    return __builtin_convertvector(h, Words) << 16;
#endif
}

INLINE void write16(void* base, int64_t i, int n, Words w) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    __m256i packed = _mm256_shuffle_epi8((__m256i)w, _mm256_set1_epi64x(0x0F0E0B0A07060302));
    write(base, i, n, (Halves)_mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, 8)));
#else
    write(base, i, n, __builtin_convertvector(w >> 16, Halves));
#endif
}

INLINE Floats from_f16(Words h) {
    Words magnitude = (h & 0x7FFF) << 13;
    Words normal = magnitude + (112u << 23);
    Words subnormal = (Words)(__builtin_convertvector((SignedWords)(h & 0x3FF), Floats) * 0x1p-24f);
    Words bits = (h & 0x7C00) == 0 ? subnormal : normal;
    bits = (h & 0x7C00) == 0x7C00 ? magnitude | 0x7F800000 : bits;
    return (Floats)(bits | (h & 0x8000) << 16);
}

INLINE Words to_f16(Floats x) {
    Words bits = (Words)x & 0x7FFFFFFF;
    Words normal = (bits - (112u << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
    // Beside 0.5 the spacing of fp32 is that of fp16's subnormals, so the addition rounds.
    Words subnormal = (Words)((Floats)bits + 0.5f) - 0x3F000000;
    Words h = bits < (113u << 23) ? subnormal : normal;
    h = bits >= (143u << 23) ? Words{} + 0x7C00 : h;
    h = bits > 0x7F800000 ? Words{} + 0x7E00 : h;
    return h | ((Words)x >> 16 & 0x8000);
}

// Returns the bits without a NaN's payload, which rounding could carry into the sign.
INLINE Words roundable(Floats x) { return x != x ? Words{} + 0x7FC00000 : (Words)x; }

template <class V, Dtype D>
INLINE V load(const void* base, int64_t i, int n) {
    if constexpr (D == BF16) return (Floats)read16(base, i, n);
    else if constexpr (D == F16) return from_f16(read16(base, i, n) >> 16);
    else return read<V>(base, i, n);
}

// Rounds bf16 state up with the probability that the 16 bits of `noise` give. TAME says that no NaN
// has a payload in those bits.
template <Dtype D, bool TAME = false, class V>
INLINE void store(void* base, int64_t i, int n, V x, Words noise) {
    if constexpr (D == BF16) write16(base, i, n, (TAME ? (Words)x : roundable(x)) + noise);
    else if constexpr (D == F16) write16(base, i, n, to_f16(x) << 16);
    else write(base, i, n, x);
}

template <Dtype D, bool TAME = false, class V>
INLINE void store_nearest(void* base, int64_t i, int n, V x) {
    store<D, TAME>(base, i, n, x, 0x7FFF + ((Words)x >> 16 & 1));
}

template <class V, Dtype D>
INLINE V load_master(const void* weight, const void* remainder, int64_t i, int n) {
    V p = load<V, D>(weight, i, n);
    if constexpr (D == BF16) {
        SignedWords low = (SignedWords)read16(remainder, i, n) >> 16;
        return p + p != p ? (Floats)((Words)p + (Words)low) : p;
    } else if constexpr (D == F16) {
        Floats master = p + read<Floats>(remainder, i, n);
        return from_f16(to_f16(master)) == p ? master : p;
    }
    return p;
}

template <Dtype D, class V>
INLINE void store_master(void* weight, void* remainder, int64_t i, int n, V p) {
    if constexpr (D == BF16) {
        Words bits = roundable(p);
        write16(weight, i, n, bits + 0x8000);
        write16(remainder, i, n, bits << 16);
    } else if constexpr (D == F16) {
        Words h = to_f16(p);
        write16(weight, i, n, h << 16);
        write(remainder, i, n, p - from_f16(h));
    } else {
        write(weight, i, n, p);
    }
}

template <class X>
INLINE X hashed(X x) {
    x = (x ^ x >> 16) * 0x21F0AAAD;
    x = (x ^ x >> 15) * 0x735A2D97;
    return x ^ x >> 15;
}

INLINE Floats root(Floats x) {
    for (int j = 0; j < LANES<Floats>; j++) x[j] = __builtin_sqrtf(x[j]);
    return x;
}

INLINE Doubles root(Doubles x) {
    for (int j = 0; j < LANES<Doubles>; j++) x[j] = __builtin_sqrt(x[j]);
    return x;
}

// Returns the maximum, or NaN if either is NaN, as torch does.
template <class V>
INLINE V maximum(V a, V b) {
    return a != a ? a : (a > b ? a : b);
}

// Converts between floats and doubles, for as many lanes as doubles have.
template <class To, class From>
INLINE To converted(From x) {
    if constexpr (std::is_same_v<To, From>) return x;
    To y{};
    for (int j = 0; j < LANES<Doubles>; j++) y[j] = x[j];
    return y;
}

// Converts a register of either type to one or two registers of doubles.
INLINE void widen(Doubles x, Doubles (&out)[2]) { out[0] = x, out[1] = Doubles{}; }

INLINE void widen(Floats x, Doubles (&out)[2]) {
    typedef double Wide __attribute__((vector_size(2 * BYTES)));
    Wide wide = __builtin_convertvector(x, Wide);
    std::memcpy(out, &wide, sizeof wide);
}

// Adds a * b to `sum`. The product of two floats is exact in a double, so fusing it changes no bit.
template <class V>
INLINE void add_product(Doubles& sum, Doubles a, Doubles b) {
#if defined(__AVX512F__)
    if constexpr (std::is_same_v<V, Floats>) return void(sum = _mm512_fmadd_pd(a, b, sum));
#elif defined(__AVX2__)
    if constexpr (std::is_same_v<V, Floats>) return void(sum = _mm256_fmadd_pd(a, b, sum));
#endif
    sum += a * b;
}

template <class V>
INLINE double total(V v) {
    double sum = 0;
    for (int j = 0; j < LANES<V>; j++) sum += v[j];
    return sum;
}
