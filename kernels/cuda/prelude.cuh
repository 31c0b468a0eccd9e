// What every kernel may use, users' too. All else in this folder is internal.

// A gradient, and whether it holds a partial sum. `values` is null if nobody needs it.
struct Target {
    float* values;
    long long adds;

    __device__ void put(long long at, float value) const { values[at] = adds ? values[at] + value : value; }
};

// Philox-4x32-10, with the positions laid out as on the host.
struct RandomStream {
    unsigned key[2], tag[2];

    __device__ uint4 words(unsigned long long counter) const {
        uint4 w = make_uint4(unsigned(counter), unsigned(counter >> 32), tag[0], tag[1]);
        unsigned first = key[0], second = key[1];
#pragma unroll
        for (int round = 0; round < 10; round++) {
            w = make_uint4(__umulhi(w.z, 0xcd9e8d57u) ^ w.y ^ first, w.z * 0xcd9e8d57u,
                           __umulhi(w.x, 0xd2511f53u) ^ w.w ^ second, w.x * 0xd2511f53u);
            first += 0x9e3779b9u;
            second += 0xbb67ae85u;
        }
        return w;
    }

    __device__ unsigned bits(unsigned long long position) const {
        uint4 w = words(position / 64 * 16 + position % 16);
        unsigned word = position % 64 / 16;
        return word == 0 ? w.x : word == 1 ? w.y : word == 2 ? w.z : w.w;
    }

    // In [0, 1), and the same number as the host's.
    __device__ float uniform(unsigned long long position) const { return float(bits(position) >> 8) / 16777216.0f; }
};

// The random numbers of one use of an operator. The pass's stream is in memory, so that a replayed graph draws anew.
struct Random {
    const RandomStream* pass;
    unsigned long long label;

    __device__ RandomStream stream() const {
        RandomStream inverted = {{~pass->key[0], ~pass->key[1]}, {pass->tag[0], pass->tag[1]}};
        uint4 w = inverted.words(label);
        return {{w.x, w.y}, {w.z, w.w}};
    }
};

// The first thing that has gone wrong in a session. `site` is 0 until then.
struct FaultRecord {
    long long site, details[3];
};

// Makes the step fail, and keeps its update from the weights. Of several calls, the first counts.
struct Fault {
    FaultRecord* record;
    long long site;

    __device__ void raise(long long first, long long second, long long third) const {
        if (atomicCAS(reinterpret_cast<unsigned long long*>(&record->site), 0ull, site) != 0) return;
        record->details[0] = first, record->details[1] = second, record->details[2] = third;
    }
};

// Shares `0..count` among the threads of a grid that runs along x.
#define FOR_EACH(i, count) \
    for (long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x; i < (count); i += gridDim.x * (long long)blockDim.x)

