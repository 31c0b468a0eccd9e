// A chain of elementwise functions in one pass. `STEPS` is defined before this file, for each chain anew, as a list of
// `{is binary, code, the other input or -1, whether the result so far is on the left}`. The templates turn it into
// straight code. The functions' constants are arguments, so that chains that differ only in them share a kernel.
//
// `SAVES_OUTPUT` is defined for a single function whose backward is given its output in place of its input.

#ifndef STEPS
#define STEPS {{false, GELU, -1, true}, {true, MUL, 1, true}, {true, SUB, 2, true}, {true, DIV, 3, false}}
#endif

constexpr int INPUTS = 4, MOST_STEPS = 8;

struct Step {
    bool is_binary;
    int code, other;
    bool is_left;
};

struct Tensors {
    Floats at[INPUTS];
};

struct Constants {
    Unary at[MOST_STEPS];
};

constexpr Step ALL_STEPS[] = STEPS;
constexpr int LENGTH = sizeof(ALL_STEPS) / sizeof(Step);

// A bit for each input that the steps from `S` on read.
template <int S> constexpr unsigned READ = (ALL_STEPS[S].other < 0 ? 0 : 1 << ALL_STEPS[S].other) | READ<S + 1>;
template <> constexpr unsigned READ<LENGTH> = 1;

#define EACH_INPUT(input) UNROLLED(input, INPUTS) if (READ<0> >> input & 1)

// The step `S` of the element `k`, given the result so far.
template <int S> DEVICE float apply(const Constants& constants, const Pack (&x)[INPUTS], int k, float value) {
    constexpr Step step = ALL_STEPS[S];
    if constexpr (!step.is_binary) {
        return unary<step.code>(constants.at[S], value);
    } else {
        float other = step.other < 0 ? value : x[step.other < 0 ? 0 : step.other].at[k];
        return step.is_left ? binary<step.code>(value, other) : binary<step.code>(other, value);
    }
}

template <int S> DEVICE float apply_from(const Constants& constants, const Pack (&x)[INPUTS], int k, float value) {
    if constexpr (S == LENGTH) return value;
    else return apply_from<S + 1>(constants, x, k, apply<S>(constants, x, k, value));
}

DEVICE Pack apply_all(const Constants& constants, const Pack (&x)[INPUTS]) {
    Pack y;
    EIGHT(k) y.at[k] = apply_from<0>(constants, x, k, x[0].at[k]);
    return y;
}

// The gradient of the result before the step `S`, which is `value`. Those of the later steps' other inputs are added to `dx`.
template <int S>
DEVICE float pass_back(const Constants& constants, const Pack (&x)[INPUTS], Pack (&dx)[INPUTS], int k, float value, float seed) {
    if constexpr (S == LENGTH) {
        return seed;
    } else {
        constexpr Step step = ALL_STEPS[S];
#ifdef SAVES_OUTPUT
        float result = value;
#else
        float result = apply<S>(constants, x, k, value);
#endif
        float gradient = pass_back<S + 1>(constants, x, dx, k, result, seed);
        if constexpr (!step.is_binary) {
            return unary_gradient<step.code>(constants.at[S], value, result, gradient);
        } else {
            constexpr int input = step.other < 0 ? 0 : step.other;
            float other = step.other < 0 ? value : x[input].at[k];
            float2 both = step.is_left ? binary_gradients<step.code>(value, other, gradient) : binary_gradients<step.code>(other, value, gradient);
            gradient = step.is_left ? both.x : both.y;
            (step.other < 0 ? gradient : dx[input].at[k]) += step.is_left ? both.y : both.x;
            return gradient;
        }
    }
}

KERNEL_OF(2) map(Tensors inputs, Constants constants, Floats y, Size count) {
    FOR_PACKS(i, count) {
        Pack x[INPUTS] = {};
        EACH_INPUT(input) x[input] = load_pack(inputs.at[input], i, count);
        store_pack(y, i, count, apply_all(constants, x));
    }
}

// The steps of `y + bias + residual`, after a product that has not done them itself.
KERNEL_OF(2) epilogue(Constants constants, Floats bias, Size width, Floats residual, Floats y, Size count) {
    FOR_PACKS(i, count) {
        Pack x[INPUTS] = {load_pack(y, i, count)}, added = load_pack(residual, i, count);
        Size column = i % width;
        Pack shifts = load<8>(bias, column, width);
        // The pack may run on into the next rows.
        if (!IS_PACKED && bias && column + 8 > width) EIGHT(k) shifts.at[k] = bias[(column + k) % width];
        EIGHT(k) x[0].at[k] = x[0].at[k] + shifts.at[k] + added.at[k];
        store_pack(y, i, count, apply_all(constants, x));
    }
}

KERNEL_OF(1) map_backward(Tensors inputs, Constants constants, Floats dy, Tensors targets, Size count) {
    FOR_PACKS(i, count) {
        Pack x[INPUTS] = {}, dx[INPUTS] = {}, seeds = load_pack(dy, i, count);
        EACH_INPUT(input) x[input] = load_pack(inputs.at[input], i, count);
        EIGHT(k) {
            float gradient = pass_back<0>(constants, x, dx, k, x[0].at[k], seeds.at[k]);
            dx[0].at[k] += gradient;
        }
        EACH_INPUT(input) store_pack(targets.at[input], i, count, dx[input]);
    }
}
