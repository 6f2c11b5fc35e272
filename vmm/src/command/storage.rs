//! Where the guest's files are, as the VM's process knows it.

use std::ffi::CString;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use crate::base::lock;
use crate::block::Disk;
use crate::share::Share;

#[derive(Default)]
pub struct Storage {
    /// Each with its tag.
    pub shares: Vec<(CString, Arc<Share>)>,
    /// Those that have lost no write yet.
    pub disks: Mutex<Vec<Arc<Disk>>>,
}

/// What the guest's programs may not have learnt of.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Findings {
    /// Each names a file or a disk whose writes did not all reach the host.
    pub lost: Vec<String>,
    /// What was looked for, and the host has but does not show.
    pub hidden: Vec<PathBuf>,
}

impl Storage {
    /// Gives each once.
    pub fn take_findings(&self) -> Findings {
        let mut findings = Findings::default();
        for report in self.shares.iter().map(|(_, share)| share.take_report()) {
            let lost = report.lost.iter();
            (findings.lost)
                .extend(lost.map(|(path, cause)| format!("{} is lost: {cause}", path.display())));
            findings.hidden.extend(report.hidden);
        }
        let mut disks = lock(&self.disks);
        let disks = disks.extract_if(.., |disk| disk.has_lost_a_write());
        (findings.lost)
            .extend(disks.map(|disk| format!("the disk {} is lost", disk.path().display())));
        findings
    }
}

impl Findings {
    const MOST: usize = 256;

    pub fn add(&mut self, more: &Self) {
        self.lost.extend_from_slice(&more.lost);
        self.lost.truncate(Self::MOST);
        self.hidden.extend_from_slice(&more.hidden);
        self.hidden.truncate(Self::MOST);
    }

    /// Returns whether there were any.
    pub fn name_lost(&self, writer: &str) -> bool {
        (self.lost.iter()).for_each(|loss| log::error!("some of what {writer} wrote to {loss}"));
        !self.lost.is_empty()
    }
}
