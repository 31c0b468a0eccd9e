// Max pooling of channels-last images. Backward gathers, so that no two threads add to one element. The rows of `window` are the sizes of
// the input, of the output and of the window, and its stride, padding and dilation, each for the height and the width.

fn max_pool(i: u32) {
    let pixel = i / given.channels;
    let own = vec2u(pixel / given.window[1].y % given.window[1].x, pixel % given.window[1].y);
    let image = pixel / given.window[1].y / given.window[1].x * given.window[0].x * given.window[0].y;
    var best = -infinity();
    var winner = 0xffffffffu;
    for (var down = 0u; down < given.window[2].x; down++) {
        for (var across = 0u; across < given.window[2].y; across++) {
            let at = own * given.window[3].xy + vec2u(down, across) * given.window[5].xy - given.window[4].xy;
            if any(at >= given.window[0].xy) { continue; }
            let place = at.x * given.window[0].y + at.y;
            let value = x((image + place) * given.channels + i % given.channels);
            if value > best || is_nan(value) || winner == 0xffffffffu {
                if !is_nan(best) || is_nan(value) { best = value; winner = place; }
            }
        }
    }
    set_y(i, best);
    set_winners(i, winner);
}

fn max_pool_backward(i: u32) {
    let pixel = i / given.channels;
    let place = pixel % (given.window[0].x * given.window[0].y);
    let image = pixel / (given.window[0].x * given.window[0].y);
    let padded = vec2u(place / given.window[0].y, place % given.window[0].y) + given.window[4].xy;
    let earliest = padded - min(padded, (given.window[2].xy - 1u) * given.window[5].xy);
    let first = (earliest + given.window[3].xy - 1u) / given.window[3].xy;
    let end = min(padded / given.window[3].xy + 1u, given.window[1].xy);
    var total = 0.0;
    for (var row = first.x; row < end.x; row++) {
        for (var column = first.y; column < end.y; column++) {
            let output = ((image * given.window[1].x + row) * given.window[1].y + column) * given.channels + i % given.channels;
            if winners(output) == place { total += dy(output); }
        }
    }
    set_dx(i, total);
}
