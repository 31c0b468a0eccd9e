//! Writes a whole shader: the functions that reach its tensors, its entry point, and what it uses of the library.
//!
//! Each buffer is bound once, as plain words that may be read and written, however many tensors lie in it.

use std::collections::BTreeMap;

use slotgrad_kernels::copy::Element;

use super::library;

/// All that a shader's text depends on.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Shader {
    pub entry: &'static str,
    /// A user's source, or generated functions.
    pub text: String,
    /// Its functions then keep within their tensors.
    pub is_users: bool,
    pub definitions: BTreeMap<&'static str, String>,
    /// The fields of `given` are each list with its rows, each number with its type, and each tensor's start and count.
    pub lists: Vec<(&'static str, usize)>,
    pub numbers: Vec<(&'static str, &'static str)>,
    pub tensors: Vec<Binding>,
    pub bindings: usize,
    /// How many of the bindings `word` reaches.
    pub reached: usize,
    /// The logarithm of a chunk's words.
    pub shift: u32,
    pub has_subgroups: bool,
    pub has_f16: bool,
    pub counts_loops: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Binding {
    pub name: &'static str,
    /// Its type's number.
    pub element: usize,
    /// The binding of each of its chunks. A missing tensor has none.
    pub slots: Vec<usize>,
    pub writes: bool,
    pub adds: bool,
}

impl Binding {
    fn element(&self) -> Element {
        use Element::*;
        [F32, Bf16, F16, I64, I32, U8, Bool][self.element]
    }
}

impl Shader {
    pub fn write(&self) -> String {
        // Two threads may write parts of one word only by atomics, and a binding has one type.
        let is_atomic = self.tensors.iter().any(|own| own.writes && !own.slots.is_empty() && own.element().bytes() < 4);
        let word = if is_atomic { "atomic<u32>" } else { "u32" };
        let mut all = format!("{}{}\n\nstruct Given {{\n", if self.has_f16 { "enable f16; " } else { "" }, self.text);
        all.extend(self.lists.iter().map(|(name, rows)| format!("    {name}: array<vec4u, {rows}>,\n")));
        all.extend(self.numbers.iter().map(|(name, kind)| format!("    {name}: {kind},\n")));
        all.extend(
            self.tensors.iter().map(|Binding { name, .. }| format!("    {name}_start: u32, {name}_count: u32,\n")),
        );
        all += "}\n@group(0) @binding(0) var<uniform> given: Given;\n";
        for slot in 0..self.bindings {
            all += &format!("@group(0) @binding({}) var<storage, read_write> memory{slot}: array<{word}>;\n", slot + 1);
        }
        all.extend(self.tensors.iter().map(|tensor| self.accessors(tensor, is_atomic)));
        if !is_atomic && !self.is_users {
            let slots = Vec::from_iter(0..self.reached);
            all += &format!("fn word(at: u32) -> u32 {{ {} return 0u; }}\n", by_chunk(&slots, 28, "return PLACE;"));
            all += &format!("fn set_word(at: u32, bits: u32) {{ {} }}\n", by_chunk(&slots, 28, "PLACE = bits;"));
        }
        library::complete(all + &self.entry_point(), &self.definitions)
    }

    fn entry_point(&self) -> String {
        let (entry, threads, lanes) = (self.entry, &self.definitions["THREADS"], &self.definitions["LANES"]);
        let [parameters, subgroups] = match self.has_subgroups {
            true => [
                ", @builtin(subgroup_id) own: u32, @builtin(num_subgroups) count: u32, @builtin(subgroup_invocation_id) place: u32",
                "subgroup_place = vec3u(own, count, place);",
            ],
            false => [""; 2],
        };
        let number = if lanes == "1u" { format!("number * {threads} + thread") } else { "number".to_owned() };
        format!(
            "var<private> lane: u32;
@compute @workgroup_size({threads})
fn entry_point(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32{parameters}) {{
    lane = thread % {lanes}; {subgroups}
    let number = group.y * given.groups_across + group.x;
    if {number} < given.all_calls {{ {entry}({number}); }}
    {}
}}\n",
            if self.counts_loops { "check_loops();" } else { "" }
        )
    }

    /// Floats are `f32` in a shader, an `i64` is a `vec2u`, and the other integers are `u32`.
    fn accessors(&self, tensor @ Binding { name, slots, writes, adds, .. }: &Binding, is_atomic: bool) -> String {
        let element = tensor.element();
        let kind = if element.is_float() {
            "f32"
        } else if element == Element::I64 {
            "vec2u"
        } else {
            "u32"
        };
        let mut all = format!("const has_{name} = {};\n", !slots.is_empty());
        let access = |statement: &str| match slots[..] {
            [slot] => statement.replace("PLACE", &format!("memory{slot}[at]")),
            _ => by_chunk(slots, self.shift, statement),
        };
        if slots.is_empty() {
            return format!(
                "{all}fn {name}(i: u32) -> {kind} {{ return {kind}(); }}\nfn set_{name}(i: u32, value: {kind}) {{}}\n"
            );
        }
        let load = access(if is_atomic { "return atomicLoad(&PLACE);" } else { "return PLACE;" });
        let (per_word, mask) = (4 / element.bytes().min(4), u32::MAX >> (32 - 8 * element.bytes().min(4)));
        let shift = format!("(at % {per_word}u * {}u)", 32 / per_word);
        let bits = format!("(({name}_word(at / {per_word}u) >> {shift}) & {mask}u)");
        let (value, stored) = match element {
            Element::F32 => (format!("bitcast<f32>({name}_word(at))"), "bitcast<u32>(new_value)"),
            Element::I32 => (format!("{name}_word(at)"), "new_value"),
            Element::I64 => (format!("vec2u({name}_word(2u * at), {name}_word(2u * at + 1u))"), ""),
            Element::Bf16 => (format!("bitcast<f32>({bits} << 16u)"), "bf16_bits(new_value)"),
            Element::F16 => (format!("f16_value({bits})"), "f16_bits(new_value)"),
            Element::Bool => (format!("u32({bits} != 0u)"), "u32(new_value != 0u)"),
            _ => (bits, "(new_value & 255u)"),
        };
        let guard = |result: &str| {
            if self.is_users { format!("if i >= given.{name}_count {{ return {result}; }} ") } else { String::new() }
        };
        let fallback = if slots.len() > 1 { " return 0u;" } else { "" };
        all += &format!("fn {name}_word(at: u32) -> u32 {{ {load}{fallback} }}\n");
        all += &format!(
            "fn {name}(i: u32) -> {kind} {{ {}let at = given.{name}_start + i; return {value}; }}\n",
            guard(&format!("{kind}()"))
        );
        if !writes {
            return all;
        }
        let store = match (is_atomic, per_word) {
            (false, _) => "PLACE = bits;",
            (true, 1) => "atomicStore(&PLACE, bits);",
            (true, _) => "atomicAnd(&PLACE, ~mask); atomicOr(&PLACE, bits);",
        };
        all += &format!("fn {name}_store(at: u32, mask: u32, bits: u32) {{ {} }}\n", access(store));
        let new = match (adds, element) {
            (false, _) => "value".to_owned(),
            (true, Element::I64) => format!("long_sum({name}(i), value)"),
            (true, _) => format!("{name}(i) + value"),
        };
        let stores = match element {
            Element::I64 => {
                format!("{name}_store(2u * at, 0u, new_value.x); {name}_store(2u * at + 1u, 0u, new_value.y);")
            }
            _ if per_word == 1 => format!("{name}_store(at, 0u, {stored});"),
            _ => format!("{name}_store(at / {per_word}u, {mask}u << {shift}, {stored} << {shift});"),
        };
        all + &format!(
            "fn set_{name}(i: u32, value: {kind}) {{ {}let at = given.{name}_start + i; let new_value = {new}; {stores} }}\n",
            guard("")
        )
    }
}

/// A statement about `PLACE`, which is the word `at` of some consecutive chunks with these bindings.
fn by_chunk(slots: &[usize], shift: u32, statement: &str) -> String {
    let case = |(chunk, slot)| {
        format!(
            "case {chunk}u: {{ {} }} ",
            statement.replace("PLACE", &format!("memory{slot}[at & {}u]", (1u32 << shift) - 1))
        )
    };
    format!("switch at >> {shift}u {{ {}default: {{}} }}", String::from_iter(slots.iter().enumerate().map(case)))
}
