// The elementwise functions and their derivatives. The compiler keeps only the case of a template's code.

enum UnaryCode {
    RELU, SIGMOID, TANH, EXP, LOG, SQRT, RSQRT, SIN, COS, ABS, NEG, GELU, GELU_TANH, SILU, ELU, LEAKY_RELU, SOFTPLUS,
    CLAMP, PLUS, TIMES, OVER, POWER,
};

enum BinaryCode { ADD, SUB, MUL, DIV, MAXIMUM, MINIMUM, POW };

// The constants of a function.
struct Unary {
    float first, second;
};

DEVICE float normal_cdf(float x) { return 0.5f * erfcf(-0.70710678f * x); }
DEVICE float gelu_gate(float x) { return sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); }

template <int code> DEVICE float unary(Unary f, float x) {
    switch (code) {
    case RELU: return x < 0.0f ? 0.0f : x;
    case SIGMOID: return sigmoid(x);
    case TANH: return tanhf(x);
    case EXP: return expf(x);
    case LOG: return logf(x);
    case SQRT: return sqrtf(x);
    case RSQRT: return 1.0f / sqrtf(x);
    case SIN: return sinf(x);
    case COS: return cosf(x);
    case ABS: return fabsf(x);
    case NEG: return -x;
    case GELU: return x * normal_cdf(x);
    case GELU_TANH: return x * gelu_gate(x);
    case SILU: return x * sigmoid(x);
    case ELU: return x > 0.0f ? x : f.first * expm1f(x);
    case LEAKY_RELU: return x > 0.0f ? x : f.first * x;
    case SOFTPLUS: return f.first * x > f.second ? x : softplus(f.first * x) / f.first;
    case CLAMP: return clamped(x, f.first, f.second);
    case PLUS: return x + f.first;
    case TIMES: return x * f.first;
    case OVER: return x / f.first;
    default: return powf(x, f.first);
    }
}

// Each case reads only the one of `x` and `y` that the operator saves.
template <int code> DEVICE float unary_gradient(Unary f, float x, float y, float dy) {
    switch (code) {
    case RELU: return y <= 0.0f ? 0.0f : dy;
    case SIGMOID: return dy * y * (1.0f - y);
    case TANH: return dy * (1.0f - y * y);
    case EXP: return dy * y;
    case LOG: return dy / x;
    case SQRT: return dy / (2.0f * y);
    case RSQRT: return -0.5f * dy * y * y * y;
    case SIN: return dy * cosf(x);
    case COS: return -dy * sinf(x);
    case ABS: return dy * sign(x);
    case NEG: return -dy;
    case GELU: return dy * (normal_cdf(x) + x * 0.39894228f * expf(-0.5f * x * x));
    case GELU_TANH: {
        // Where the gate is 0 or 1, the cubic's slope may have overflowed.
        float gate = gelu_gate(x), spread = gate * (1.0f - gate);
        return dy * (spread == 0.0f ? gate : gate + x * spread * 1.59576912f * (1.0f + 0.134145f * x * x));
    }
    case SILU: return dy * sigmoid(x) * (1.0f + x * sigmoid(-x));
    case ELU: return x > 0.0f ? dy : dy * f.first * expf(x);
    case LEAKY_RELU: return x > 0.0f ? dy : dy * f.first;
    case SOFTPLUS: return f.first * x > f.second ? dy : dy * sigmoid(f.first * x);
    case CLAMP: return f.first <= x && x <= f.second ? dy : 0.0f;
    case PLUS: return dy;
    case TIMES: return dy * f.first;
    case OVER: return dy / f.first;
    default: return f.first == 0.0f ? 0.0f : dy * f.first * powf(x, f.first - 1.0f);
    }
}

template <int code> DEVICE float binary(float a, float b) {
    switch (code) {
    case ADD: return a + b;
    case SUB: return a - b;
    case MUL: return a * b;
    case DIV: return a / b;
    case MAXIMUM: return isnan(a) || a > b ? a : b;
    case MINIMUM: return isnan(a) || a < b ? a : b;
    default: return powf(a, b);
    }
}

// The gradients of `a` and of `b`.
template <int code> DEVICE float2 binary_gradients(float a, float b, float dy) {
    float tied = a == b ? 0.5f * dy : dy;
    switch (code) {
    case ADD: return make_float2(dy, dy);
    case SUB: return make_float2(dy, -dy);
    case MUL: return make_float2(dy * b, dy * a);
    case DIV: return make_float2(dy / b, -dy * (a / b / b));
    case MAXIMUM: return make_float2(a < b ? 0.0f : tied, b < a ? 0.0f : tied);
    case MINIMUM: return make_float2(a > b ? 0.0f : tied, b > a ? 0.0f : tied);
    default:
        return make_float2(b == 0.0f ? 0.0f : dy * b * powf(a, b - 1.0f),
                           a == 0.0f && b >= 0.0f ? 0.0f : dy * powf(a, b) * logf(a));
    }
}

