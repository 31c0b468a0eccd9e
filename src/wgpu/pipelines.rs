//! Compiles shaders, each once for an adapter.

use std::hash::BuildHasher;
use std::path::Path;

use foldhash::HashMap;

use super::adapter::{Context, count};
use super::source::Shader;
use crate::error::lock;
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct Pipelines(HashMap<Shader, wgpu::ComputePipeline>);

impl Context {
    pub fn pipeline(&self, shader: Shader) -> Result<wgpu::ComputePipeline> {
        if let Some(known) = lock(&self.pipelines).0.get(&shader) {
            return Ok(known.clone());
        }
        let text = shader.write();
        if let Some(folder) = std::env::var_os("SLOTGRAD_WGSL") {
            let file = Path::new(&folder).join(format!(
                "{}-{:016x}.wgsl",
                shader.entry,
                foldhash::quality::FixedState::default().hash_one(&text)
            ));
            let unwritten = |cause| {
                Error::new(
                    ErrorKind::Setting,
                    format!("SLOTGRAD_WGSL must name a folder, but {} cannot be written: {cause}", file.display()),
                )
            };
            std::fs::write(&file, &text).map_err(unwritten)?;
        }
        count("pipelines");
        let mut said = String::new();
        let compiled = self.trying(|device| {
            let module = parse(device, &shader, text);
            said.extend(pollster::block_on(module.get_compilation_info()).messages.into_iter().map(|own| own.message));
            compile(device, &shader, &module)
        });
        self.check()?;
        let pipeline = compiled.map_err(|cause| {
            let cause = if said.is_empty() { cause.to_string() } else { said };
            Error::new(ErrorKind::Device, format!("the shader `{}` does not compile: {}", shader.entry, cause.trim()))
        })?;
        Ok(lock(&self.pipelines).0.entry(shader).or_insert(pipeline).clone())
    }
}

fn parse(device: &wgpu::Device, shader: &Shader, text: String) -> wgpu::ShaderModule {
    let (label, source) = (Some(shader.entry), wgpu::ShaderSource::Wgsl(text.into()));
    // The counter with which wgpu ends every loop slows the inner ones, and keeps them from being unrolled.
    let checks =
        wgpu::ShaderRuntimeChecks { force_loop_bounding: shader.is_users, ..wgpu::ShaderRuntimeChecks::checked() };
    // SAFETY: each loop of the library's shaders counts up to a bound or halves a range, and all other checks stay on.
    unsafe { device.create_shader_module_trusted(wgpu::ShaderModuleDescriptor { label, source }, checks) }
}

fn compile(device: &wgpu::Device, shader: &Shader, module: &wgpu::ShaderModule) -> wgpu::ComputePipeline {
    let label = Some(shader.entry);
    let entries = Vec::from_iter((0..=shader.bindings as u32).map(|binding| {
        let ty = if binding == 0 {
            wgpu::BufferBindingType::Uniform
        } else {
            wgpu::BufferBindingType::Storage { read_only: false }
        };
        let ty = wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None };
        wgpu::BindGroupLayoutEntry { binding, visibility: wgpu::ShaderStages::COMPUTE, ty, count: None }
    }));
    let tensors = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
    let layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
        label,
        bind_group_layouts: &[Some(&tensors)],
        immediate_size: 0,
    });
    device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout: Some(&layout),
        module,
        entry_point: Some("entry_point"),
        // The library's shaders write their shared memory before they read it.
        compilation_options: wgpu::PipelineCompilationOptions {
            zero_initialize_workgroup_memory: shader.is_users,
            ..Default::default()
        },
        cache: None,
    })
}
