use super::Capturer;
use crate::profiler::linux::btf::Btf;
use crate::profiler::linux::example::TEXT;
use crate::profiler::linux::example_process::*;
use crate::profiler::linux::files::Files;
use crate::profiler::linux::vmstat::{GuestPaging, VmStat};
use crate::profiler::sample::{Backing, IP, Mapping, SP};

const IN_PROGRAM: (u8, u64, u64) = (3, CODE, STACK + 0x100);

fn capturer(stack_bytes: usize) -> Capturer {
    Capturer::new(layout(&btf()).unwrap(), 0, stack_bytes)
}

#[test]
fn a_sample_has_its_thread_its_mappings_and_the_present_parts_of_its_stack() {
    let (task, program) = capture(&mut capturer(1 << 20), &memory(), IN_PROGRAM).unwrap();
    assert_eq!((task.pid, task.tid), (7, 8));
    assert_eq!([task.process_name(), task.thread_name()], ["app", "worker"]);
    let program = program.unwrap();
    let (addresses, backing) = (
        CODE..CODE + 0x1000,
        Backing::File {
            number: 0,
            offset: 0x1000,
        },
    );
    assert_eq!(program.mappings.unwrap(), [Mapping { addresses, backing }]);
    let [(0, file)] = &program.files[..] else {
        panic!()
    };
    assert_eq!(
        (&file.path[..], &file.head[..]),
        (&b"/usr/app"[..], &[1; 4096][..])
    );
    let parts = (program.stack.iter()).map(|it| (it.address - STACK, it.bytes.len(), it.bytes[0]));
    assert_eq!(
        Vec::from_iter(parts),
        [(0x80, 0xf80, 0xaa), (0x2000, 0x800, 0xbb)]
    );

    let program = capture(&mut capturer(0x1000), &memory(), IN_PROGRAM)
        .unwrap()
        .1
        .unwrap();
    assert_eq!(
        program.stack.iter().map(|it| it.bytes.len()).sum::<usize>(),
        0x1000
    );
}

#[test]
fn mappings_are_sent_again_only_when_they_have_changed() {
    let (mut capturer, mut memory) = (capturer(8), memory());
    let at = layout(&btf()).unwrap().at;
    let mut sends = |memory: &_| {
        let program = capture(&mut capturer, memory, IN_PROGRAM)
            .unwrap()
            .1
            .unwrap();
        (program.mappings.is_some(), program.files.len())
    };
    assert_eq!([sends(&memory), sends(&memory)], [(true, 1), (false, 0)]);
    memory.set(MM + at.mm_flushes, &[2]);
    assert_eq!(sends(&memory), (false, 0));
    // Another library of the same size takes the place of the first.
    let inode = MM + 6 * 1024;
    memory.set(inode + at.inode_number, &[100]);
    memory.set(MM + at.mm_flushes, &[3]);
    assert_eq!(sends(&memory), (true, 1));
}

#[test]
fn a_programs_registers_are_found_at_each_stage_of_the_way_into_the_kernel_and_out() {
    let (memory, mut capturer) = (memory(), capturer(8));
    let (top, trampoline) = (KERNEL_STACK_TOP, TRAMPOLINE_TOP);
    for (rip, rsp, expected) in [
        (SYSTEM_CALL, STACK + 0x100, (0x30, 0x100, true)),
        (SYSTEM_CALL + 8, 0x4000, (0x30, 0x200, true)),
        (SYSTEM_CALL + 16, top - 16, (0x30, 0x200, true)),
        (SYSTEM_CALL + 32, top - 168, (0x10, 0x300, true)),
        (TEXT, top - 1000, (0x10, 0x300, true)),
        (WAY_BACK, trampoline - 16, (0x10, 0x300, true)),
        (TEXT, trampoline - 48, (0x20, 0x400, false)),
        (TEXT, top - 48, (0x10, 0x300, false)),
    ] {
        let found = capture(&mut capturer, &memory, (0, rip, rsp))
            .unwrap()
            .1
            .unwrap()
            .registers;
        let has_all = found.iter().all(Option::is_some);
        assert_eq!(
            (
                found[IP].unwrap() - CODE,
                found[SP].unwrap() - STACK,
                has_all
            ),
            expected,
            "{rip:x} {rsp:x}"
        );
    }
}

#[test]
fn a_task_in_the_middle_of_execve_has_no_program() {
    let mut memory = memory();
    memory.set(MM + layout(&btf()).unwrap().at.mm_code_start, &[0]);
    let (task, program) = capture(&mut capturer(8), &memory, (0, TEXT, 0)).unwrap();
    assert!(task.pid == 7 && program.is_none());
}

#[test]
fn the_page_cache_gives_only_the_pages_that_it_has() {
    let (memory, layout) = (&memory(), &layout(&btf()).unwrap());
    let program = capture(&mut capturer(8), memory, IN_PROGRAM)
        .unwrap()
        .1
        .unwrap();
    let page = |index| Some(Files { memory, layout }.page(&program.files[0].1.inode, index)?[0]);
    assert_eq!(
        [0, 1, 2, 3, 4, 64].map(page),
        [Some(1), None, Some(4), Some(5), None, None]
    );
}

#[test]
fn paging_figures_add_up_over_the_cpus() {
    let counters = VmStat::of(&kernel(), &Btf::parse(&btf()).unwrap()).unwrap();
    let mut memory = memory();
    let before = counters.read(&memory).unwrap();
    memory.set(variable("vm_event_states"), &[2, 4, 5, 6, 100, 7, 10, 20]);
    memory.set(
        variable("vm_event_states") + 0x400,
        &[2, 0, 0, 0, 50, 1, 1, 2],
    );
    memory.set(variable("vm_node_stat"), &[0, 9]);
    memory.set(variable("vm_zone_stat"), &[3]);
    let after = counters.read(&memory).unwrap();
    let expected = GuestPaging {
        minor_faults: 142,
        major_faults: 8,
        paged_in_bytes: 2048,
        paged_out_bytes: 2048,
        swapped_in_pages: 5,
        swapped_out_pages: 6,
        scanned_pages: 33,
        reclaimed_pages: 9,
        free_bytes: 3 * 4096,
    };
    assert_eq!(
        (after.since(before), before.since(after)),
        (Some(expected), None)
    );
}
