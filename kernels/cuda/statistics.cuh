// The mean and the variance of a norm, from one pass. The sums are of distances from one of the elements, in more
// precision than those have, so a large mean costs no accuracy.

struct Sums {
    double first, second;
};

// `offset` makes up for the rounding of the mean.
struct Statistics {
    float mean, inverse, offset;

    DEVICE float normalised(float x) const { return (x - mean) * inverse + offset; }
};

struct Moments {
    double mean, variance;

    DEVICE Statistics statistics(float eps) const {
        double inverse = 1.0 / sqrt(variance + eps);
        return {float(mean), float(inverse), float((float(mean) - mean) * inverse)};
    }
};

DEVICE void add_distance(Accumulator& sum, Accumulator& squares, float x, float origin) {
    Accumulator distance = Accumulator(x) - origin;
    sum += distance, squares += distance * distance;
}

DEVICE Moments moments_of(Sums sums, float origin, Size count) {
    double mean = sums.first / max(count, Size(1)), variance = sums.second / max(count, Size(1)) - mean * mean;
    return {origin + mean, variance < 0.0 ? 0.0 : variance};
}

