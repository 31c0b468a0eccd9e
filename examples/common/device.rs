//! The choice of a device on the command line.

use slotgrad::distributed::Ranks;
use slotgrad::{Device, Result};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Kind {
    Cpu,
    /// An NVIDIA GPU, one for each rank of a machine
    Cuda,
    /// Any GPU, through Vulkan, Metal or DirectX. It needs the feature `wgpu`
    Wgpu,
}

impl Kind {
    /// The default is a thread for each of this rank's cores.
    pub fn device(self, threads: Option<usize>) -> Result<Device> {
        let ranks = Ranks::world()?;
        let builder = Device::builder().threads(threads.unwrap_or(ranks.cores()));
        match self {
            Self::Cpu => builder.build(),
            Self::Cuda => builder.build_cuda(slotgrad::cuda::Options::new(ranks.local_rank())),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => builder.build_wgpu(slotgrad::wgpu::Options::new(0)),
            #[cfg(not(feature = "wgpu"))]
            Self::Wgpu => Err(slotgrad::Error::new(
                slotgrad::ErrorKind::Device,
                "`--device wgpu` needs `--features wgpu` before the `--`",
            )),
        }
    }
}
