// ggml's block formats, read where they lie. Each is one function from a group of 16 elements to its codes,
// four bytes at a time, and its scale: an element is ((code - ZERO) * scale + offset) * UNIT.
// Two groups are a span. Offsets are in bytes.

constexpr u32 ONES = 0x01010101;

template <int N> struct Words {
    u32 w[N];
    __device__ u32 operator[](int k) const { return w[k]; }
};

struct Group {
    Words<4> codes;  // a field of each byte
    float scale;
    float offset = -0.0f;  // which adds nothing, even to -0, so the compiler drops it
    int bits = 8;
    int start = 0;

    // The codes alone, with their lowest bit at `to`.
    __device__ Words<4> bytes(int to) const {
        Words<4> moved;
        for (int k = 0; k < 4; k++) moved.w[k] = codes[k] >> start - to & ((1 << bits) - 1 << to) * ONES;
        return moved;
    }
};

// SHARING elements have one scale.
template <int BYTES_, int ELEMENTS, int SHARING_, int ZERO_, int OVER = 1> struct Format {
    static constexpr int BYTES = BYTES_, SPANS = ELEMENTS / 32, SHARING = SHARING_, ZERO = ZERO_;
    static constexpr float UNIT = 1.0f / OVER;  // kept out of the scale, which would be subnormal in f16
    static constexpr bool HAS_OFFSET = false;
    static constexpr bool CAN_UNDERFLOW = false;  // whether a scale can be too small for f16
    static constexpr bool IS_F8 = false;          // whether the codes are floats, with no scale
};

__device__ constexpr int common_power_of_two(int a, int b) { return (a | b) & -(a | b); }

// A block `at` bytes into memory that is aligned to 16. `at` is a multiple of MULTIPLE.
template <int MULTIPLE> struct Block {
    const u8* memory;
    int at;
    const u32* codebook;

    __device__ u32 byte(int offset) const { return memory[at + offset]; }
    __device__ u32 pair(int offset) const { return *(const u16*)(memory + at + offset); }
    __device__ float f16(int offset) const { return from_f16(pair(offset)); }

    // Of the runs of N words that follow START, the one with this index, in the widest loads that it allows. Each
    // is shifted down by up to 7 bits, with anything in their place.
    template <int N, int START> __device__ Words<N> words(int index, int shift = 0) const {
        constexpr int WIDTH = common_power_of_two(MULTIPLE | START, 4 * N);
        Words<N> run;
        if constexpr (WIDTH >= 4) {
            struct alignas(WIDTH) Aligned { Words<N> run; };
            run = ((const Aligned*)(memory + at + START))[index].run;
            for (int k = 0; k < N; k++) run.w[k] >>= shift;
        } else {
            int skewed = at + START % 4;
            const u32* whole = (const u32*)(memory + (skewed & ~3)) + START / 4 + N * index;
            u32 last = skewed & 3 ? whole[N] : 0;  // never a word that the run has no byte of
            for (int k = 0; k < N; k++)
                run.w[k] = __funnelshift_r(whole[k], k + 1 < N ? whole[k + 1] : last, 8 * skewed + shift);
        }
        return run;
    }
    template <int START> __device__ u32 word(int index) const { return words<1, START>(index)[0]; }
};

// The same field of each byte.
template <int BITS> __device__ u32 fields(u32 word, int start) { return word >> start & ((1 << BITS) - 1) * ONES; }

// The bits that `mask` has in each byte come from `other`.
__device__ inline u32 with_fields(u32 word, u32 other, u32 mask) { return word & ~(mask * ONES) | other & mask * ONES; }

// The lowest four bits, one to a byte.
__device__ inline u32 spread(u32 bits) { return (bits & 15) * 0x00204081 & ONES; }

template <class Codes> __device__ Group group_of(float scale, Codes codes) {
    return {{{codes(0), codes(1), codes(2), codes(3)}}, scale};
}

// A span's number is `even + odd`. Given apart, they show the compiler which loads two spans share.
#define DECODER template <int MULTIPLE> __device__ static Group decode(Block<MULTIPLE> x, int group, int span, int half, int even, int odd)
#define WORDS(N, START) x.template words<N, START>
#define WORD(START) x.template word<START>

template <bool HAS_MINIMUM, bool HAS_FIFTH_BIT>
struct Legacy : Format<18 + 2 * HAS_MINIMUM + 4 * HAS_FIFTH_BIT, 32, 32, HAS_MINIMUM ? 0 : 8 << HAS_FIFTH_BIT> {
    static constexpr bool HAS_OFFSET = HAS_MINIMUM;
    DECODER {
        auto low = WORDS(4, 2 + 2 * HAS_OFFSET + 4 * HAS_FIFTH_BIT)(0);
        float offset = HAS_OFFSET ? x.f16(2) : -0.0f;
        if (!HAS_FIFTH_BIT) return {low, x.f16(0), offset, 4, 4 * half};
        u32 high = x.pair(2 + 2 * HAS_OFFSET + 2 * half);
        for (int k = 0; k < 4; k++) low.w[k] = fields<4>(low[k], 4 * half) | spread(high >> 4 * k) << 4;
        return {low, x.f16(0), offset};
    }
};
using q4_0 = Legacy<false, false>;
using q4_1 = Legacy<true, false>;
using q5_0 = Legacy<false, true>;
using q5_1 = Legacy<true, true>;

struct q8_0 : Format<34, 32, 32, 128> {
    DECODER {
        auto codes = WORDS(4, 2)(half);
        return group_of(x.f16(0), [&](int k) { return codes[k] ^ 128 * ONES; });
    }
};

struct f8_e4m3 : Format<32, 32, 32, 0> {
    static constexpr bool IS_F8 = true;
    DECODER {
        return {WORDS(4, 0)(half), 1};
    }
};

struct q1_0 : Format<18, 128, 32, 1> {
    DECODER {
        u32 bits = x.pair(2 + 2 * group);
        return group_of(x.f16(0), [&](int k) { return 2 * spread(bits >> 4 * k); });
    }
};

struct q2_0 : Format<18, 64, 32, 1> {
    DECODER {
        u32 bits = WORD(2)(group);
        return group_of(x.f16(0), [&](int k) {
            u32 two = (bits >> 8 * k & 255) * 0x1001;
            return (two | two << 6) & 3 * ONES;
        });
    }
};

// Four spans share 32 bytes, with two bits of each byte to a span. Here an even span's are the lowest.
template <int START, int MULTIPLE> __device__ Words<4> pairs_of_bits(Block<MULTIPLE> x, int even, int half) {
    return WORDS(4, START)(even / 4 * 2 + half, (even & 2) * 2);
}

// A format with an offset counts its codes from the middle one. What is then left of the offset is small, and loses
// little to f16.
template <int ZERO> __device__ float centred(float scale, float minimum) { return fmaf(ZERO, scale, -minimum); }

struct q2_K : Format<84, 256, 16, 2> {
    static constexpr bool HAS_OFFSET = true;
    DECODER {
        auto codes = pairs_of_bits<16>(x, even, half);
        u32 both = WORD(0)(even / 2) >> (odd * 2 + half) * 8;
        float scale = x.f16(80) * (both & 15);
        return {codes, scale, centred<2>(scale, x.f16(82) * (both >> 4 & 15)), 2, odd * 2};
    }
};

struct q3_K : Format<110, 256, 16, 4> {
    DECODER {
        auto low = pairs_of_bits<32>(x, even, half);
        auto high = WORDS(4, 0)(half, even);
        u32 scales = fields<4>(WORD(96)(even / 2 % 2), even / 4 * 4) | fields<2>(WORD(104)(0), even / 2 * 2) << 4;
        int scale = (scales >> (odd * 2 + half) * 8 & 63) - 32;
        for (int k = 0; k < 4; k++) low.w[k] = with_fields(low[k], high[k] << 2 + odd, 4 << odd * 2);
        return {low, x.f16(108) * scale, -0.0f, 3, odd * 2};
    }
};

template <bool HAS_FIFTH_BIT> struct Q45_K : Format<144 + 32 * HAS_FIFTH_BIT, 256, 32, 8 << HAS_FIFTH_BIT> {
    static constexpr bool HAS_OFFSET = true;
    DECODER {
        auto head = WORDS(4, 0)(0);
        // The first four spans have a byte each. Its two spare bits go to one of the last four.
        auto six_bits = [&](int which) {
            u32 own = head[1 + which];
            u32 four = even < 4 ? own : fields<4>(head[3], 4 * which) | own >> 2 & 0x30 * ONES;
            return permute(four & 63 * ONES, 0, 0x4440 + span % 4);
        };
        auto low = WORDS(4, 16 + 32 * HAS_FIFTH_BIT)(even + half);
        float scale = from_f16(head[0]) * six_bits(0);
        float offset = centred<(8 << HAS_FIFTH_BIT)>(scale, from_f16(head[0] >> 16) * six_bits(1));
        if (!HAS_FIFTH_BIT) return {low, scale, offset, 4, odd * 4};
        auto high = WORDS(4, 16)(half, even);
        for (int k = 0; k < 4; k++) low.w[k] = with_fields(low[k] >> odd * 4, high[k] << 4 - odd, 16);
        return {low, scale, offset, 5};
    }
};
using q4_K = Q45_K<false>;
using q5_K = Q45_K<true>;

struct q6_K : Format<210, 256, 16, 32> {
    DECODER {
        auto low = WORDS(4, 0)((even & 4) + odd * 2 + half, (even & 2) * 2);
        auto high = pairs_of_bits<128>(x, even, half);
        for (int k = 0; k < 4; k++) low.w[k] = with_fields(low[k], high[k] << 4 - odd * 2, 48);
        return {low, x.f16(208) * (signed char)x.byte(192 + group), -0.0f, 6};
    }
};

// Runs of 32, 16 and 4 bytes. Each byte is a fraction of 256, whose digits in base 3 are the codes.
struct tq1_0 : Format<54, 256, 32, 1> {
    DECODER {
        auto run = WORDS(4, 0)(group < 10 ? half : 2);
        u32 last = WORD(48)(0);
        return group_of(x.f16(52), [&](int k) {
            u32 fractions = group < 15 ? run[k] : last;
            u32 power = permute(0x1B090301, 81, group < 10 ? span : group < 15 ? group - 10 : k) & 255;
            auto digits = [&](u32 two) { return ((two & 0x00FF00FF) * power & 0x00FF00FF) * 3; };
            return permute(digits(fractions), digits(fractions >> 8), 0x7351);
        });
    }
};

struct tq2_0 : Format<66, 256, 32, 1> {
    DECODER {
        return {pairs_of_bits<0>(x, even, half), x.f16(64), -0.0f, 2, odd * 2};
    }
};

// Sixteen levels, of which the first eight have the sign SIGN and the others have the other. A to D are their sizes.
template <int SIGN, u32 A, u32 B, u32 C, u32 D> struct Levels {
    // Those of a word's low nibbles, or of its high ones, raised by 128. Each nibble picks a 0 from one of the tables.
    __device__ static u32 of(u32 word, int is_high) {
        auto four = [&](u32 nibbles) {
            u32 first = permute(in_register(A), B, nibbles);
            return 128 * ONES + SIGN * (first - permute(in_register(C), D, nibbles ^ 0x8888));
        };
        return permute(four(word), four(word >> 16), is_high ? 0x7531 : 0x6420);
    }

    __device__ static Group group(float scale, Words<4> codes, int half) {
        return group_of(scale, [&](int k) { return of(codes[k], half); });
    }
};
using Iq4 = Levels<-1, 0x4153687F, 0x0A162331, 0x26190D01, 0x71594535>;
using DoubledF4 = Levels<1, 0x03020100, 0x0C080604, 0x03020100, 0x0C080604>;

struct iq4_nl : Format<18, 32, 32, 128> {
    DECODER {
        return Iq4::group(x.f16(0), WORDS(4, 2)(0), half);
    }
};

struct iq4_xs : Format<136, 256, 32, 128> {
    DECODER {
        auto head = WORDS(2, 0)(0);
        int scale = (head[1] >> 4 * span & 15 | (head[0] >> 16 + 2 * span & 3) << 4) - 32;
        return Iq4::group(from_f16(head[0]) * scale, WORDS(4, 8)(span), half);
    }
};

struct mxfp4 : Format<17, 32, 32, 128> {
    static constexpr bool CAN_UNDERFLOW = true;
    DECODER {
        u32 exponent = x.byte(0);
        float scale = __uint_as_float(exponent < 2 ? exponent + 1 << 21 : exponent - 1 << 23);
        return DoubledF4::group(scale, WORDS(4, 1)(0), half);
    }
};

struct nvfp4 : Format<36, 64, 16, 128> {
    DECODER {
        auto codes = WORDS(2, 4)(group);
        u32 bits = x.byte(group);  // an f8 with no sign, which f16 holds under another bias
        float scale = bits == 127 ? 0 : from_f16((bits & 127) << 7) * 128;
        return group_of(scale, [&](int k) { return DoubledF4::of(codes[k % 2], k / 2); });
    }
};

// The IQ types' codebooks have entries of four or eight levels, a byte each. A group has two of eight.
template <class Entry> __device__ Words<4> two_entries(const u32* codebook, Entry entry) {
    uint2 first = __ldg((const uint2*)codebook + entry(0));
    uint2 second = __ldg((const uint2*)codebook + entry(1));
    return {{first.x, first.y, second.x, second.y}};
}

// Levels above 0, negated by the lowest four bits, and raised by 128.
__device__ inline u32 with_signs(u32 levels, u32 signs) {
    u32 negative = spread(signs);
    return ((levels | 128 * ONES) ^ negative * 255) + negative;
}

// An eighth sign makes the number of negative ones even.
__device__ inline u32 even_signs(u32 seven) { return seven & 127 | __popc(seven & 127) << 7; }

__device__ inline float twice_plus_one(u32 scale) { return 2 * scale + 1; }

// A word has seven signs for each eight elements of the span, and then its scale.
__device__ inline Group scaled_by_word(float d, u32 word, int half, Words<4> levels) {
    return group_of(d * twice_plus_one(word >> 28), [&](int k) {
        return with_signs(levels[k], even_signs(word >> 14 * half + k / 2 * 7) >> k % 2 * 4);
    });
}

struct iq2_xxs : Format<66, 256, 32, 128, 8> {
    DECODER {
        auto words = WORDS(2, 2)(span);
        auto levels = two_entries(x.codebook, [&](int i) { return words[0] >> 16 * half + 8 * i & 255; });
        return scaled_by_word(x.f16(0), words[1], half, levels);
    }
};

struct iq3_xxs : Format<98, 256, 32, 128, 4> {
    DECODER {
        u32 entries = WORDS(4, 2)(even / 2)[2 * odd + half];
        Words<4> levels;
        for (int k = 0; k < 4; k++) levels.w[k] = __ldg(x.codebook + (entries >> 8 * k & 255));
        return scaled_by_word(x.f16(0), WORD(66)(span), half, levels);
    }
};

struct iq2_xs : Format<74, 256, 16, 128, 8> {
    DECODER {
        auto code = [&](int i) { return x.pair(2 + 4 * group + 2 * i); };
        auto levels = two_entries(x.codebook, [&](int i) { return code(i) & 511; });
        return group_of(x.f16(0) * twice_plus_one(x.byte(66 + span) >> 4 * half & 15),
                        [&](int k) { return with_signs(levels[k], even_signs(code(k / 2) >> 9) >> k % 2 * 4); });
    }
};

struct iq2_s : Format<82, 256, 16, 128, 8> {
    DECODER {
        u32 high = x.byte(66 + span) >> 4 * half;
        auto levels = two_entries(x.codebook, [&](int i) { return x.byte(2 + 2 * group + i) | (high >> 2 * i & 3) << 8; });
        return group_of(x.f16(0) * twice_plus_one(x.byte(74 + span) >> 4 * half & 15),
                        [&](int k) { return with_signs(levels[k], x.pair(34 + 2 * group) >> 4 * k); });
    }
};

struct iq3_s : Format<110, 256, 32, 128> {
    DECODER {
        u32 entries = WORD(2)(group);
        u32 high = x.byte(66 + span) >> 4 * half;
        return group_of(x.f16(0) * twice_plus_one(x.byte(106 + even / 2) >> odd * 4 & 15), [&](int k) {
            u32 entry = entries >> 8 * k & 255 | (high >> k & 1) << 8;
            return with_signs(__ldg(x.codebook + entry), x.pair(74 + 2 * group) >> 4 * k);
        });
    }
};

// Levels of -1, 0 and 1, moved up or down by an eighth: in eighths, raised by 9.
__device__ inline u32 shifted(u32 levels, u32 is_lowered) {
    return ((levels & 3 * ONES) + ONES & 3 * ONES) * 8 + (is_lowered ? 0 : 2 * ONES);
}

struct iq1_s : Format<50, 256, 32, 9, 8> {
    DECODER {
        u32 high = x.pair(34 + 2 * span);
        auto levels = two_entries(x.codebook, [&](int i) { return x.byte(2 + 2 * group + i) | (high >> 6 * half + 3 * i & 7) << 8; });
        return group_of(x.f16(0) * twice_plus_one(high >> 12 & 7), [&](int k) { return shifted(levels[k], high >> 15); });
    }
};

// The top four bits of each of the last four pairs of bytes are a quarter of an f16 scale.
struct iq1_m : Format<56, 256, 16, 9, 8> {
    DECODER {
        auto scales = WORDS(2, 48)(0);
        u32 quarters = scales[0] >> 12 & 0x000F000F | scales[1] >> 4 & 0x0F000F00;
        float scale = twice_plus_one(x.pair(48 + even) >> odd * 6 + 3 * half & 7);
        u32 high = x.byte(32 + group);
        auto levels = two_entries(x.codebook, [&](int i) { return x.byte(2 * group + i) | (high >> 4 * i & 7) << 8; });
        return group_of(from_f16(quarters | quarters >> 12) * scale,
                        [&](int k) { return shifted(levels[k], high >> k / 2 * 4 & 8); });
    }
};

// A half of a span of a row that starts `at` bytes into `memory`, a multiple of MULTIPLE.
template <class Type, int MULTIPLE>
__device__ Group group_in_row(const u8* memory, int at, const u32* codebook, u32 even, int odd, int half) {
    int number = Type::SPANS > 1 ? even / Type::SPANS : even + odd;
    Block<common_power_of_two(MULTIPLE, Type::BYTES)> block{memory, at + number * Type::BYTES, codebook};
    even %= Type::SPANS;
    odd %= Type::SPANS;
    return Type::decode(block, 2 * (even + odd) + half, even + odd, half, even, odd);
}

template <class Type> __device__ float element(const Group& group, int k) {
    int code = group.bytes(0)[k / 4] >> k % 4 * 8 & 255;
    if constexpr (Type::IS_F8) return from_f16(from_f8x2(code));
    return fmaf(code - Type::ZERO, group.scale, group.offset) * Type::UNIT;
}
