//! Matrix products. An operand's rows and terms may each count through up to three axes, which makes a convolution a product
//! whose windows are never stored.

use slotgrad_kernels::copy::Element;

use super::bound::Bound;
use super::driver::Temporary;
use super::{Dispatch, Wgpu};
use crate::{Precision, Result};

/// A thread adds no more terms than this, and a sum is split for the sake of more threads only into parts of so many.
const MOST_TERMS: usize = 1 << 14;
const FEWEST_TERMS: usize = 256;
/// How many threads of a subgroup read rows for it. The rows of a tile that is shared so are a multiple of this.
const MOST_SHARERS: usize = 8;

/// One axis of an index: its size, and what a step along it adds to an element's offset, and to its row and column in an image.
#[derive(Clone, Copy)]
pub(crate) struct Digit {
    pub size: usize,
    pub step: [isize; 3],
}

impl Digit {
    pub fn new(size: usize, stride: usize) -> Self {
        Self { size, step: [stride as isize, 0, 0] }
    }
}

/// The axes that an index counts through, the outermost first.
#[derive(Clone, Copy)]
pub(crate) struct Digits(pub [Digit; 3]);

impl Digits {
    pub fn plain(size: usize, stride: usize) -> Self {
        Self([Digit::new(1, 0), Digit::new(1, 0), Digit::new(size, stride)])
    }

    fn count(self) -> usize {
        self.0.iter().fold(1, |count, digit| count.saturating_mul(digit.size))
    }

    fn is_plain(self) -> bool {
        self.0[..2].iter().all(|digit| digit.size == 1)
    }
}

/// Where the rows and the columns of the digits lead. Outside the image, and between its pixels, the elements are 0.
#[derive(Clone, Copy)]
pub(crate) struct Image {
    /// The row and the column when all digits are 0.
    pub origin: [isize; 2],
    pub sizes: [usize; 2],
    /// How many rows and columns lie between two pixels.
    pub spacing: [usize; 2],
    pub strides: [usize; 2],
}

/// An operand of a product.
#[derive(Clone, Copy)]
pub(crate) struct Side {
    /// The distance between two of the batch.
    pub batch: usize,
    /// The rows of the left operand, or the columns of the right one.
    pub outer: Digits,
    pub terms: Digits,
    pub image: Option<Image>,
}

impl Side {
    /// With the size and the stride of the outer index, and those of the terms.
    pub fn plain(batch: usize, (size, stride): (usize, usize), (terms, apart): (usize, usize)) -> Self {
        Self { batch, outer: Digits::plain(size, stride), terms: Digits::plain(terms, apart), image: None }
    }

    pub fn transposed(self) -> Self {
        Self { outer: self.terms, terms: self.outer, ..self }
    }

    /// Nine rows of the shader's `sides`.
    fn words(self, dispatch: &mut Dispatch<'_>) -> Vec<[u32; 4]> {
        let Image { origin, sizes, spacing, strides } =
            self.image.unwrap_or(Image { origin: [0; 2], sizes: [1; 2], spacing: [1; 2], strides: [0; 2] });
        let mut word = |value: isize| (dispatch.narrowed(value.unsigned_abs()) as i32 * value.signum() as i32) as u32;
        let digits = self.outer.0.into_iter().chain(self.terms.0).map(|Digit { size, step: [offset, row, column] }| {
            if size > 1 { [offset, row, column, size as isize] } else { [0, 0, 0, 1] }
        });
        let extents = [0, 1].map(|at| sizes[at].saturating_mul(spacing[at]));
        let others = [[extents[0], extents[1], strides[0], strides[1]], [spacing[0], spacing[1], 0, 0]]
            .map(|row| row.map(|own| own as isize));
        digits
            .chain([[self.batch as isize, origin[0], origin[1], 0]])
            .chain(others)
            .map(|row| row.map(&mut word))
            .collect()
    }

    /// Whether neighbouring terms lie nearer to each other than neighbours of the outer index do.
    fn runs_along_terms(self) -> bool {
        let distance = |index: Digits| index.0[2].step[0].unsigned_abs().wrapping_sub(1);
        distance(self.terms) < distance(self.outer)
    }
}

/// What is done to a product's results: `activated(product + residual + bias)`.
#[derive(Clone, Copy)]
pub(crate) struct Epilogue<'a> {
    /// An element for each column of each matrix of the batch.
    pub bias: Bound,
    /// It lies as the results do.
    pub residual: Bound,
    /// The source of a function `activated`, and its constants.
    pub activation: Option<(&'a str, [u32; 4])>,
}

impl Epilogue<'_> {
    pub const NONE: Self = Self { bias: Bound::NONE, residual: Bound::NONE, activation: None };
}

/// A batch of products.
#[derive(Clone, Copy)]
pub(crate) struct Product {
    pub count: usize,
    pub sides: [Side; 2],
    /// The distances between two results of the batch, and between two of their rows.
    pub result: [usize; 2],
}

/// The results of a thread, and how it gets its operands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Tile {
    pub rows: usize,
    pub columns: usize,
    pub sharing: Sharing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Sharing {
    /// Each thread reads its own.
    None,
    /// 16 × 16 threads take both through shared memory.
    Memory,
    /// The threads of a subgroup have the same rows, and pass the left operand to each other.
    Subgroup,
}

impl Sharing {
    /// How many threads work on one tile, down and across.
    fn threads(self, wgpu: &Wgpu) -> [usize; 2] {
        match self {
            Self::None => [1, 1],
            Self::Memory => [16, 16],
            Self::Subgroup => [1, wgpu.context().subgroup_sizes[1]],
        }
    }
}

impl Product {
    fn sizes(self) -> [usize; 3] {
        [self.sides[0].outer.count(), self.sides[1].outer.count(), self.sides[0].terms.count()]
    }

    fn outputs(self) -> usize {
        self.count.saturating_mul(self.sizes()[0]).saturating_mul(self.sizes()[1])
    }

    /// Whether the best tile for large products is worth its measurement.
    fn is_large(self) -> bool {
        self.sizes()[..2].iter().all(|&size| size >= 16) && self.outputs().saturating_mul(self.sizes()[2]) >= 1 << 21
    }

    /// Into how many parts its sums are cut. That does not depend on the tile, so neither do the results.
    fn parts(self, wgpu: &Wgpu) -> usize {
        let terms = self.sizes()[2];
        (16 * wgpu.context().width() / self.outputs().max(1))
            .min(terms / FEWEST_TERMS)
            .max(terms.div_ceil(MOST_TERMS))
            .max(1)
    }

    fn tile(self, wgpu: &Wgpu) -> Tile {
        let [rows, columns, _] = self.sizes();
        let Some(&best) = wgpu.context().tile.get().filter(|_| self.is_large()) else {
            let side = |size: usize| if size >= 8 && self.outputs() >= 1 << 12 { 4 } else { 1 };
            return Tile { rows: side(rows), columns: side(columns), sharing: Sharing::None };
        };
        // A smaller tile wastes less at the edges, and makes more threads.
        let is_few = self.outputs() * self.parts(wgpu) < 16 * wgpu.context().width();
        let fitted = |size: usize, own: usize, threads: usize| match threads {
            1 => own,
            _ => size.div_ceil(threads).next_power_of_two().min(if is_few { own.min(4) } else { own }),
        };
        let [down, across] = best.sharing.threads(wgpu);
        Tile { rows: fitted(rows, best.rows, down), columns: fitted(columns, best.columns, across), ..best }
    }
}

impl Wgpu {
    /// In `init`: announces a product.
    pub(crate) fn prepare(&self, product: Product) -> Result<()> {
        if product.parts(self) > 1 {
            self.reserve(Temporary::Sums, Element::F32.bytes_of(product.outputs().saturating_mul(product.parts(self))));
        }
        if product.is_large() { self.tune() } else { Ok(()) }
    }

    /// `c = a · b` in the session's precision, unless nobody needs `c`.
    pub(crate) fn multiply(&self, product: Product, tensors: [Bound; 3], epilogue: Epilogue<'_>) -> Result<()> {
        self.multiply_by(product.tile(self), product, tensors, epilogue)
    }

    pub(super) fn multiply_by(
        &self,
        tile: Tile,
        product: Product,
        [a, b, c]: [Bound; 3],
        epilogue: Epilogue<'_>,
    ) -> Result<()> {
        let (Product { count, sides, result }, [rows, columns, terms]) = (product, product.sizes());
        if !c.is_there() || product.outputs() == 0 {
            return Ok(());
        }
        let (parts, Epilogue { bias, residual, activation }) = (product.parts(self), epilogue);
        let sized =
            |name| self.kernel(name).sizes(["batch", "rows", "columns", "parts"], [count, rows, columns, parts]);
        let (source, constants) = activation.unwrap_or(("fn activated(x: f32) -> f32 { return x; }\n", [0; 4]));
        let with_epilogue = |own| {
            let own = Dispatch::with(own, source).words("constants", [constants]).sizes(["by_batch", "by_row"], result);
            own.read("bias", bias).read("residual", residual).write("c", c)
        };
        let partial = if parts > 1 {
            self.temporary(Temporary::Sums, Element::F32, parts * product.outputs())?
        } else {
            Bound::NONE
        };
        let name = if sides.iter().any(|side| side.image.is_some()) { "convolution" } else { "product" };
        let mut own = match parts {
            1 => with_epilogue(sized(name)).define("STORE", "store_result"),
            _ => sized(name).write("partial", partial).define("STORE", "store_partial"),
        };
        let words = sides.map(|side| side.words(&mut own)).concat();
        let both = |is: fn(Side) -> bool| format!("vec2({}, {})", is(sides[0]), is(sides[1]));
        let (rounding, is_half) = match self.driver.precision {
            Precision::Bf16 => ("rounded_to_bf16", false),
            Precision::F16 => ("rounded_to_f16", self.context().has_f16 && tile.sharing == Sharing::Memory),
            _ => ("f32", false),
        };
        let threads = tile.sharing.threads(self);
        let [down, across] = [rows.div_ceil(threads[0] * tile.rows), columns.div_ceil(threads[1] * tile.columns)];
        let own = (if is_half { own.needs_f16().define("HELD", "f16") } else { own.define("HELD", "f32") })
            .read("a", a)
            .read("b", b)
            .words("sides", words)
            .sizes(["terms", "span", "tiles_down", "tiles_across"], [terms, terms.div_ceil(parts), down, across])
            .define("ARE_IMAGES", both(|side| side.image.is_some()))
            .define("ARE_SPACED", both(|side| side.image.is_some_and(|image| image.spacing != [1; 2])))
            .define("HAVE_DIGITS", both(|side| !side.terms.is_plain()))
            .define("HAVE_OUTER_DIGITS", both(|side| !side.outer.is_plain()))
            .define("ROUNDED", rounding)
            .constant("ROWS", tile.rows)
            .constant("COLUMNS", tile.columns)
            .flops(2 * product.outputs() as u64 * terms as u64);
        let (tiles, sharers) = (parts * count * down * across, self.context().subgroup_sizes[0].min(MOST_SHARERS));
        match tile.sharing {
            Sharing::None => own.entry("direct_product").run(tiles),
            Sharing::Memory => {
                own.define("ALONG_TERMS", both(Side::runs_along_terms)).entry("shared_product").run_groups(tiles, 256)
            }
            Sharing::Subgroup => (own.constant("SHARERS", sharers).constant("ROUNDS", tile.rows / sharers))
                .needs_subgroups()
                .entry("subgroup_product")
                .run_groups(tiles, threads[1]),
        }?;
        if parts > 1 {
            with_epilogue(sized("join_parts")).read("partial", partial).run(product.outputs())
        } else {
            Ok(())
        }
    }
}
