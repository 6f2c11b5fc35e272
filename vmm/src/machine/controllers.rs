//! The devices that KVM itself emulates for a whole VM: the interrupt controllers, and a PC's timer.

use anyhow::{Context, Result, ensure};
use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_PIT_SPEAKER_DUMMY,
    kvm_irqchip, kvm_pit_config, kvm_pit_state2,
};
use kvm_ioctls::VmFd;
use serde::{Deserialize, Serialize};

use super::registers::Raw;

const IRQ_CHIPS: [u32; 3] = [
    KVM_IRQCHIP_PIC_MASTER,
    KVM_IRQCHIP_PIC_SLAVE,
    KVM_IRQCHIP_IOAPIC,
];

#[derive(Deserialize, Serialize)]
pub struct Controllers {
    interrupt_controllers: [Raw<kvm_irqchip>; 3],
    #[serde(default, skip_serializing_if = "Option::is_none")]
    interval_timer: Option<Raw<kvm_pit_state2>>,
}

impl Controllers {
    /// Call this before the first vCPU is created.
    pub fn create(vm: &VmFd, is_pc: bool) -> Result<()> {
        vm.create_irq_chip()?;
        if is_pc {
            // The speaker's port also has the gate of the channel by which guests calibrate.
            let config = kvm_pit_config {
                flags: KVM_PIT_SPEAKER_DUMMY,
                ..Default::default()
            };
            (vm.create_pit2(config)).context("KVM has no interval timer, which firmware needs")?;
        }
        Ok(())
    }

    pub fn read(vm: &VmFd, is_pc: bool) -> Result<Self> {
        let mut chips = IRQ_CHIPS.map(|chip_id| kvm_irqchip {
            chip_id,
            ..Default::default()
        });
        for chip in &mut chips {
            vm.get_irqchip(chip)?;
        }
        Ok(Self {
            interrupt_controllers: chips.map(Raw),
            interval_timer: is_pc.then(|| vm.get_pit2().map(Raw)).transpose()?,
        })
    }

    pub fn write(&self, vm: &VmFd) -> Result<()> {
        ensure!(
            self.interrupt_controllers
                .each_ref()
                .map(|chip| chip.0.chip_id)
                == IRQ_CHIPS,
            "the state does not list this VM's interrupt controllers"
        );
        for Raw(chip) in &self.interrupt_controllers {
            (vm.set_irqchip(chip)).context("KVM refuses the interrupt controllers")?;
        }
        if let Some(Raw(timer)) = &self.interval_timer {
            vm.set_pit2(timer)
                .context("KVM refuses the interval timer")?;
        }
        Ok(())
    }
}
