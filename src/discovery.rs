//! The devices of this machine, of every kind that the library was built for.

use crate::{Device, Result};

/// NVIDIA's GPUs, or why there is none.
#[cfg(feature = "cuda")]
fn cuda_gpus() -> Result<Vec<Device>> {
    (0..crate::cuda::count()?).map(Device::cuda).collect()
}

#[cfg(not(feature = "cuda"))]
fn cuda_gpus() -> Result<Vec<Device>> {
    crate::error::bail!(Device, "slotgrad was built without the feature `cuda`")
}

/// The device of each adapter, which is opened when it is asked for.
#[cfg(feature = "wgpu")]
fn adapters(with_software: bool) -> impl Iterator<Item = Result<Device>> {
    let all = crate::wgpu::adapters().into_iter().enumerate();
    all.filter(move |(_, adapter)| with_software || !adapter.is_software).map(|(ordinal, _)| Device::wgpu(ordinal))
}

#[cfg(not(feature = "wgpu"))]
fn adapters(_with_software: bool) -> impl Iterator<Item = Result<Device>> {
    std::iter::empty()
}

impl Device {
    /// The CPU, and then the CUDA devices and the wgpu adapters that can be used, each with its default settings.
    pub fn discover() -> Result<Vec<Self>> {
        Ok([Self::cpu()?].into_iter().chain(cuda_gpus().unwrap_or_default()).chain(adapters(true).flatten()).collect())
    }

    /// The first GPU through CUDA, or else through wgpu, or else the CPU, with a sentence that says which it is and why. An adapter that
    /// runs on the CPU is slower than the CPU device, and is never chosen.
    ///
    /// ```
    /// let (device, choice) = slotgrad::Device::best()?;
    /// println!("{choice}"); // chose cpu (avx2, 8 threads), since slotgrad was built without the feature `cuda`
    /// # assert!(choice.contains(&format!("{device:?}")));
    /// # slotgrad::Result::<()>::Ok(())
    /// ```
    pub fn best() -> Result<(Self, String)> {
        let cuda = cuda_gpus().map_err(|cause| cause.to_string());
        let (device, reason) =
            match cuda.and_then(|all| all.into_iter().next().ok_or("the driver shows no GPU".to_owned())) {
                Ok(gpu) => (gpu, "it is the first GPU".to_owned()),
                Err(cause) => match adapters(false).next() {
                    Some(Ok(gpu)) => (gpu, format!("it is wgpu's first GPU, and {cause}")),
                    Some(Err(other)) => (Self::cpu()?, format!("{cause}, and {other}")),
                    None if cfg!(feature = "wgpu") => (Self::cpu()?, format!("{cause}, and wgpu finds no GPU")),
                    None => (Self::cpu()?, cause),
                },
            };
        let choice = format!("chose {device:?}, since {reason}");
        Ok((device, choice))
    }
}
