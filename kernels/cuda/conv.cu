// What makes a convolution a matrix product: each output pixel's window as a row of `[groups][taps][channels of a group]`.

struct ConvAxis {
    Size input, output, kernel, stride, padding, dilation;
};

struct Conv {
    ConvAxis height, width;
    Size channels, groups;

    DEVICE Size row_len() const { return height.kernel * width.kernel * channels; }
};

KERNEL unfold(Conv conv, Floats x, Floats windows, Size images) {
    const ConvAxis &h = conv.height, &w = conv.width;
    Size depth = conv.channels / conv.groups, taps = h.kernel * w.kernel;
    FOR_EACH(i, images * h.output * w.output * conv.row_len()) {
        Size pixel = i / conv.row_len(), within = i % conv.row_len(), tap = within / depth % taps;
        Size channel = within / depth / taps * depth + within % depth, image = pixel / w.output / h.output;
        Size row = pixel / w.output % h.output * h.stride + tap / w.kernel * h.dilation - h.padding;
        Size column = pixel % w.output * w.stride + tap % w.kernel * w.dilation - w.padding;
        bool is_inside = row >= 0 && row < h.input && column >= 0 && column < w.input;
        windows.put(i, is_inside ? x[((image * h.input + row) * w.input + column) * conv.channels + channel] : 0.0f);
    }
}

// The output whose tap meets this input, or -1.
DEVICE Size meeting(const ConvAxis& axis, Size input, Size tap) {
    Size distance = input + axis.padding - tap * axis.dilation;
    return distance >= 0 && distance % axis.stride == 0 && distance / axis.stride < axis.output ? distance / axis.stride : -1;
}

// Each input gathers from the windows that hold it.
KERNEL fold(Conv conv, const float* __restrict__ windows, Floats x, Size images) {
    const ConvAxis &h = conv.height, &w = conv.width;
    Size depth = conv.channels / conv.groups, taps = h.kernel * w.kernel;
    FOR_EACH(i, images * h.input * w.input * conv.channels) {
        Size pixel = i / conv.channels, channel = i % conv.channels, image = pixel / w.input / h.input;
        Size within = channel / depth * taps * depth + channel % depth;
        float sum = 0.0f;
        for (Size down = 0; down < h.kernel; down++) {
            Size row = meeting(h, pixel / w.input % h.input, down);
            for (Size across = 0; row >= 0 && across < w.kernel; across++) {
                Size column = meeting(w, pixel % w.input, across), window = (image * h.output + row) * w.output + column;
                if (column >= 0) sum += windows[window * conv.row_len() + within + (down * w.kernel + across) * depth];
            }
        }
        x.put(i, sum);
    }
}
