//! One dispatch: its kernel, its tensors and its numbers.

use std::fmt;

use slotgrad_kernels::copy::Element;
use wgpu::BufferUsages;

use super::adapter::count;
use super::bound::{Bound, Readable, Writable};
use super::queue::Command;
use super::source::{Binding, Shader};
use super::{Random, StepCount, Wgpu};
use crate::error::{ensure, lock};
use crate::gpu::faults::{Describe, RECORD_BYTES};
use crate::gpu::{STREAM_BYTES, Start};
use crate::plan::{Launch, Units};
use crate::task::span::Remote;
use crate::{Error, ErrorKind, Result};

/// Shaders count in 32 bits, and some of them with a sign.
const MOST_ELEMENTS: usize = (1 << 31) - (1 << 28);
/// The threads of a group in which each works alone, and the most that every adapter allows.
const THREADS: usize = 64;
const MOST_THREADS: usize = 256;
const MOST_GROUPS_ACROSS: usize = 65_535;

/// A dispatch that is being described. [`Wgpu::dispatch`] starts one, and [`run`](Self::run) or [`run_groups`](Self::run_groups) makes it.
#[derive(Clone)]
#[must_use = "call `run`"]
pub struct Dispatch<'a> {
    pub(super) wgpu: &'a Wgpu,
    /// The name that profiles give it.
    method: &'static str,
    shader: Shader,
    tensors: Vec<(&'static str, Bound, bool)>,
    numbers: Vec<u32>,
    lists: Vec<u32>,
    /// The chunks that are bound, in the order of their bindings.
    chunks: Vec<u64>,
    loops_long: bool,
    /// It has the tensors of an earlier stage, and reads little of them.
    pub(super) is_later_stage: bool,
    /// Its arithmetic, and what it moves beside its tensors.
    work: (u64, usize),
    failure: Option<Error>,
}

impl Wgpu {
    /// In `forward` or `backward`: starts to describe a dispatch of the function `entry` in a WGSL `source`, whose one parameter is a
    /// `u32`. The [module's page](super#a-kernel-for-your-operator) says what the source may use.
    ///
    /// A step is recorded once and then replayed, so `forward` and `backward` must make the same dispatches each time.
    pub fn dispatch(&self, source: &str, entry: &'static str) -> Dispatch<'_> {
        let mut own = self.kernel(entry).loops_long();
        (own.shader.text, own.shader.is_users) = (source.to_owned(), true);
        own
    }

    /// The same for a function of the library's shaders.
    pub(crate) fn kernel(&self, entry: &'static str) -> Dispatch<'_> {
        let (shader, (tensors, numbers, lists, chunks)) = (Shader { entry, ..Shader::default() }, Default::default());
        Dispatch {
            wgpu: self,
            method: entry,
            shader,
            tensors,
            numbers,
            lists,
            chunks,
            loops_long: false,
            is_later_stage: false,
            work: (0, 0),
            failure: None,
        }
    }
}

impl Dispatch<'_> {
    /// Gives the source `name(i)`, which reads an element, and `has_name`, which is `false` for `None`.
    pub fn read(mut self, name: &'static str, tensor: impl Readable) -> Self {
        self.tensors.push((name, tensor.bound(), false));
        self
    }

    /// The same, and `set_name(i, value)`. That adds to a gradient which holds a partial sum.
    pub fn write(mut self, name: &'static str, tensor: impl Writable) -> Self {
        self.tensors.push((name, tensor.bound(), true));
        self
    }

    /// Gives it `given.name`, a `u32`.
    pub fn size(mut self, name: &'static str, value: usize) -> Self {
        let word = self.narrowed(value);
        self.number(name, "u32", word)
    }

    /// Gives it `given.name`, an `f32`.
    pub fn float(self, name: &'static str, value: f32) -> Self {
        self.number(name, "f32", value.to_bits())
    }

    /// Gives it `random_uniform(position)`, which is the number that the CPU has there.
    pub fn random(self, Random([address, label]): Random) -> Self {
        self.read("random_pass", Bound::new(Remote { address, len: STREAM_BYTES }, Element::I32))
            .long("random_label", label)
    }

    /// Gives it `step_count(0u)`, which is a `vec2u` with the low half first.
    pub fn step_count(self, StepCount(address): StepCount) -> Self {
        self.read("step_count", Bound::new(Remote { address, len: size_of::<u64>() }, Element::I64))
    }

    /// Calls the function once for each number below `count`, in a thread of its own.
    pub fn run(self, count: usize) -> Result<()> {
        self.start(count, 1)
    }

    /// Calls the function in a workgroup for each number below `count`. It has so many `threads`, up to 256, and `lane` is the number
    /// of each.
    pub fn run_groups(self, count: usize, threads: usize) -> Result<()> {
        ensure!(
            (1..=MOST_THREADS).contains(&threads),
            Kernel,
            "a workgroup cannot have {threads} threads: give from 1 to {MOST_THREADS}"
        );
        self.start(count, threads)
    }

    /// For a kernel that shares each line of `width` elements among `LANES` threads.
    pub(crate) fn run_lines(self, lines: usize, width: usize) -> Result<()> {
        let context = self.wgpu.context();
        // Where the threads are a processor's vector lanes, a barrier costs more than a long loop does.
        let is_alone = width <= 32 || (context.adapter.is_software && width <= 1 << 12);
        let lanes = if is_alone { 1 } else { (width / 8).next_power_of_two().clamp(32, MOST_THREADS) };
        let across = match (is_alone, context.has_subgroups) {
            (true, _) => "across_one",
            (false, true) => "across_subgroups",
            (false, false) => "across_group",
        };
        let own = self.define("ACROSS", across).loops_long();
        (if !is_alone && context.has_subgroups { own.needs_subgroups() } else { own }).start(lines, lanes)
    }

    pub(crate) fn sizes<const N: usize>(self, names: [&'static str; N], values: [usize; N]) -> Self {
        names.into_iter().zip(values).fold(self, |own, (name, value)| own.size(name, value))
    }

    /// Gives it `given.name`, which has rows of four words.
    pub(crate) fn words(mut self, name: &'static str, rows: impl IntoIterator<Item = [u32; 4]>) -> Self {
        let before = self.lists.len();
        self.lists.extend(rows.into_iter().flatten());
        self.lists.resize(self.lists.len().max(before + 4), 0);
        self.shader.lists.push((name, (self.lists.len() - before) / 4));
        self
    }

    /// The same with rows of up to four sizes.
    pub(crate) fn list<const N: usize>(mut self, name: &'static str, rows: &[[usize; N]]) -> Self {
        let rows = Vec::from_iter(
            rows.iter().map(|row| std::array::from_fn(|at| row.get(at).map_or(0, |&size| self.narrowed(size)))),
        );
        self.words(name, rows)
    }

    /// Gives it `given.name[0].xy`.
    pub(crate) fn long(self, name: &'static str, value: u64) -> Self {
        self.words(name, [[value as u32, (value >> 32) as u32, 0, 0]])
    }

    /// Puts `value` wherever the library's shaders have the word `name`.
    pub(crate) fn define(mut self, name: &'static str, value: impl ToString) -> Self {
        self.shader.definitions.insert(name, value.to_string());
        self
    }

    /// The same for a `u32`.
    pub(crate) fn constant(self, name: &'static str, value: usize) -> Self {
        self.define(name, format_args!("{value}u"))
    }

    /// Adds functions that have been generated.
    pub(crate) fn with(mut self, text: &str) -> Self {
        self.shader.text += text;
        self
    }

    /// Another function of the same dispatch, which keeps its name in profiles.
    pub(crate) fn entry(mut self, entry: &'static str) -> Self {
        self.shader.entry = entry;
        self
    }

    /// Says that a thread's loops have no small bound. Software adapters may cut such loops short, which is then made an error.
    pub(crate) fn loops_long(self) -> Self {
        Self { loops_long: true, ..self }
    }

    pub(crate) fn needs_f16(mut self) -> Self {
        self.shader.has_f16 = true;
        self
    }

    /// Gives it `raise(first, second, third)` for one thread to call, and `is_faulty()`.
    pub(crate) fn fault(mut self, describe: Describe) -> Self {
        let site = self.wgpu.run().map(|mut run| run.pass.site(describe));
        let site = site.map_err(|error| self.failure = Some(error)).unwrap_or(0);
        self.site(site)
    }

    /// The same for a site that exists.
    pub(super) fn site(self, site: u64) -> Self {
        self.recording().long("site", site)
    }

    /// Gives it the session's fault `record`.
    pub(super) fn recording(self) -> Self {
        let address = self.wgpu.run().map_or(0, |run| run.pass.record);
        let is_bound = self.tensors.iter().any(|(name, ..)| *name == "record");
        if is_bound {
            self
        } else {
            self.write("record", Bound::new(Remote { address, len: RECORD_BYTES }, Element::I64))
        }
    }

    /// Gives it `word(address)` and `set_word(address, value)`. An address has the position of one of `chunks` in its four highest bits.
    pub(super) fn reaching(mut self, chunks: &[u64], bytes: usize) -> Self {
        (self.chunks, self.shader.reached, self.work.1) = (chunks.to_vec(), chunks.len(), bytes);
        self
    }

    pub(super) fn needs_subgroups(mut self) -> Self {
        self.shader.has_subgroups = true;
        self
    }

    pub(crate) fn flops(mut self, flops: u64) -> Self {
        self.work.0 = flops;
        self
    }

    fn number(mut self, name: &'static str, kind: &'static str, bits: u32) -> Self {
        self.shader.numbers.push((name, kind));
        self.numbers.push(bits);
        self
    }

    pub(super) fn narrowed(&mut self, value: usize) -> u32 {
        if value > MOST_ELEMENTS {
            let message =
                format!("it has a size of {value}, but wgpu counts only to {MOST_ELEMENTS}: use smaller tensors");
            self.failure.get_or_insert(Error::new(ErrorKind::Size, message));
        }
        value as u32
    }

    fn start(mut self, count: usize, lanes: usize) -> Result<()> {
        let (wgpu, context) = (self.wgpu, self.wgpu.context());
        if count == 0 {
            return Ok(());
        }
        wgpu.flush_jobs()?;
        if wgpu.run()?.how == Start::Listed {
            let moved =
                self.tensors.iter().filter(|(name, _, writes)| *writes || *name == "earlier" || !self.is_later_stage);
            let moved = moved.map(|(_, own, writes)| own.bytes.len * (1 + usize::from(*writes && own.adds)));
            let (flops, bytes) = (self.work.0, self.work.1 + moved.sum::<usize>());
            wgpu.run()?.listed.push(Launch { method: self.method, bytes, flops, units: Units::Plain });
            return Ok(());
        }
        if self.loops_long && context.adapter.is_software {
            let site = wgpu.run()?.pass.site(|_| {
                let message = "a thread has gone round its loops more often than this software adapter allows: use smaller sizes, the CPU or a GPU";
                Error::new(ErrorKind::Device, message)
            });
            self.shader.counts_loops = true;
            self = self.recording().long("loop_site", site);
        }
        let threads = if lanes == 1 { THREADS } else { lanes };
        let groups = count.div_ceil(threads / lanes);
        let across = groups.div_ceil(groups.div_ceil(MOST_GROUPS_ACROSS));
        self = self
            .constant("LANES", lanes)
            .constant("THREADS", threads)
            .sizes(["all_calls", "groups_across", "always_zero"], [count, across, 0]);
        self.bind();
        let Self { shader, mut numbers, lists, chunks, failure, .. } = self;
        failure.map_or(Ok(()), Err)?;
        ensure!(
            chunks.len() <= context.bindings,
            Device,
            "its tensors lie in {} buffers of up to {} bytes, but {} binds only {} at once: use a smaller batch or model",
            chunks.len(),
            context.chunk_bytes,
            context.adapter.name,
            context.bindings
        );
        numbers.splice(..0, lists);
        numbers.resize(numbers.len().next_multiple_of(4), 0);
        let pipeline =
            context.pipeline(Shader { bindings: chunks.len(), shift: (context.chunk_bytes / 4).ilog2(), ..shader })?;
        wgpu.issue((pipeline, chunks, numbers), [across, groups.div_ceil(across)].map(|own| own as u32))
    }

    /// Gives each tensor's chunks their bindings, and the shader each tensor's place.
    fn bind(&mut self) {
        let context = self.wgpu.context();
        for (name, tensor, writes) in std::mem::take(&mut self.tensors) {
            let (first, start) = context.locate(tensor.bytes.address);
            let spanned = if tensor.is_there() { (start + tensor.bytes.len).div_ceil(context.chunk_bytes) } else { 0 };
            let slots =
                Vec::from_iter((first..first + spanned as u64).map(|chunk| binding_of(&mut self.chunks, chunk)));
            let count = self.narrowed(tensor.count());
            self.numbers.extend([(start / tensor.element.bytes()) as u32, count]);
            self.shader.tensors.push(Binding {
                name,
                element: tensor.element.number(),
                slots,
                writes,
                adds: writes && tensor.adds,
            });
        }
    }
}

/// The position of a chunk in a list, to which it is added if it is new.
pub(super) fn binding_of(chunks: &mut Vec<u64>, chunk: u64) -> usize {
    chunks.iter().position(|&own| own == chunk).unwrap_or_else(|| {
        chunks.push(chunk);
        chunks.len() - 1
    })
}

impl Wgpu {
    /// Makes the dispatch of a pipeline with some chunks and numbers, and keeps it.
    fn issue(&self, key: (wgpu::ComputePipeline, Vec<u64>, Vec<u32>), groups: [u32; 2]) -> Result<()> {
        let (context, run, (pipeline, chunks, numbers)) = (self.context(), &mut *self.run()?, &key);
        if let Some(known) = run.recorded.known.get(&key) {
            context.dispatch(std::slice::from_ref(known));
            return Ok(());
        }
        let given = context.own_buffer(size_of_val(&numbers[..]), BufferUsages::UNIFORM, true)?;
        let view = given.get_mapped_range_mut(..).map_err(|cause| context.failed(&format!("has failed ({cause})")));
        view?.slice(..).copy_from_slice(bytemuck::cast_slice(numbers));
        given.unmap();
        let (heap, layout) = (lock(&context.heap), pipeline.get_bind_group_layout(0));
        let buffers = [&given].into_iter().chain(chunks.iter().map(|&chunk| heap.buffer(chunk)));
        let entries = Vec::from_iter(
            (0..)
                .zip(buffers)
                .map(|(binding, own)| wgpu::BindGroupEntry { binding, resource: own.as_entire_binding() }),
        );
        count("bind groups");
        let tensors = context.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &layout,
            entries: &entries,
        });
        drop(entries);
        drop(heap);
        let command = Command { pipeline: pipeline.clone(), tensors, groups };
        context.dispatch(std::slice::from_ref(&command));
        match run.how {
            Start::Alone => _ = run.recorded.known.insert(key, command),
            _ => run.recorded.commands.push(command),
        }
        Ok(())
    }
}

impl fmt::Debug for Dispatch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dispatch").field("entry", &self.shader.entry).finish_non_exhaustive()
    }
}
