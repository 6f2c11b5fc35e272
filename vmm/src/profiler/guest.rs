//! Finds a running guest's kernel, and what its BTF opens to us.

use anyhow::{Result, anyhow};

use super::linux::btf::Btf;
use super::linux::symbol_file::SymbolFile;
use super::linux::{Kernel, Missing};
use super::protocol::Query;
use super::target::Target;

/// Searching an image that has no symbols is slow, and it may be half-loaded only so often.
const MOST_SEARCHES: u32 = 3;

#[derive(Default)]
pub struct Search {
    failures: u32,
}

impl Search {
    /// Gives `None` if there is no Linux, or none yet.
    pub fn kernel(&mut self, vm: &Target, file: Option<&SymbolFile>) -> Result<Option<Kernel>> {
        if self.failures == MOST_SEARCHES {
            return Ok(None);
        }
        vm.ask(&Query::FindKernelSpace)?;
        let found = Kernel::find(vm, file);
        self.failures += u32::from(matches!(found, Err(Missing::Symbols)));
        Ok(found.ok())
    }
}

/// Lets `vm` be read beyond the kernel's image, and gives `read` the kernel's types. The inner error
/// says why that cannot be done in this guest.
pub fn with_btf<T>(
    vm: &Target,
    kernel: &Kernel,
    read: impl FnOnce(&Btf) -> Result<T>,
) -> Result<Result<T>> {
    if !vm.about.sees_processes {
        return Ok(Err(anyhow!(
            "an older pmcvm runs this VM; start it again, or migrate it"
        )));
    }
    let bytes = kernel.btf(vm).unwrap_or_default();
    let (Some(root), Some(btf)) = (kernel.root(vm), Btf::parse(&bytes)) else {
        return Ok(Err(anyhow!(
            "found no BTF in its kernel, which needs CONFIG_DEBUG_INFO_BTF and CONFIG_KALLSYMS_ALL"
        )));
    };
    vm.ask(&Query::UseRoot(root))?;
    Ok(read(&btf))
}
