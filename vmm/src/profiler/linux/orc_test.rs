use kvm_bindings::kvm_regs;

use super::super::example::Pieces;
use super::{Format, Table, Tables, Unwinder};

const TEXT: u64 = 0xffff_ffff_9a00_0000;
const ADDRESSES: u64 = TEXT + 0x10_0000;
const ENTRIES: u64 = TEXT + 0x20_0000;
const TASK_STACK: u64 = 0xffff_c900_0000_3000;
const INTERRUPT_STACK: u64 = 0xffff_c900_0001_3000;
const BPF: u64 = 0xffff_ffff_c000_1000;

fn callers(memory: &Pieces, tables: Tables, [rip, rsp, rbp]: [u64; 3]) -> Vec<u64> {
    let (registers, mut stack) = (
        kvm_regs {
            rip,
            rsp,
            rbp,
            ..Default::default()
        },
        Vec::new(),
    );
    Unwinder::new(tables).callers(memory, &registers, &mut stack);
    stack
}

fn saved_registers(ip: u64, cs: u64, sp: u64) -> [u64; 21] {
    let mut words = [0; 21];
    (words[16], words[17], words[19]) = (ip, cs, sp);
    words
}

#[test]
fn an_interrupt_leads_back_through_the_task_to_its_system_call() {
    for (format, sp, call, registers) in [
        (Format::Before6_4, 5, 0, 1),
        (Format::Since6_4, 5, 2, 3 | 8),
        (Format::Since7_1, 3, 2, 3 | 8),
    ] {
        let mut memory = Pieces::default();
        let [handler, switch, entry, function, system_call] =
            [0, 1, 2, 3, 4].map(|n| TEXT + 0x100 * n);
        let table = [
            (handler, [16, 0, 0, 0, sp, call]),
            (switch, [8, 0, 0, 0, 9, call]),
            (entry, [0, 0, 0, 0, sp, registers]),
            (function, [24, 0, 0, 0, sp, call]),
            (system_call, [0, 0, 0, 0, sp, registers]),
        ];
        memory.put_orc(ADDRESSES, ENTRIES, &table);
        // The call in `switch` is its last instruction, so it returns to the start of `entry`.
        memory.put_words(INTERRUPT_STACK, &[0, entry, TASK_STACK]);
        let interrupted = saved_registers(function, 0x10, TASK_STACK + 22 * 8);
        let from_user = saved_registers(TEXT, 0x33, TASK_STACK);
        let task = [
            &[entry + 9][..],
            &interrupted,
            &[0, 0, system_call + 9],
            &from_user,
        ];
        memory.put_words(TASK_STACK, &task.concat());

        let tables = vec![Table {
            code: TEXT..ADDRESSES,
            addresses: ADDRESSES,
            entries: ENTRIES,
            count: 5,
        }];
        assert_eq!(Format::of(&memory, &tables[0]), Some(format));
        assert_eq!(
            callers(
                &memory,
                Tables { format, tables },
                [handler + 5, INTERRUPT_STACK, 0]
            ),
            [entry - 1, entry + 8, function, system_call + 8],
        );
    }
}

#[test]
fn code_without_a_table_is_unwound_by_frame_pointers() {
    let mut memory = Pieces::default();
    let tagged = TASK_STACK + 4 * 8 + 1;
    let frames = [TASK_STACK + 16, TEXT + 0x11, tagged, TEXT + 0x21];
    let interrupted = saved_registers(TEXT + 0x30, 0x10, INTERRUPT_STACK);
    memory.put_words(TASK_STACK, &[&frames[..], &interrupted].concat());
    assert_eq!(
        callers(&memory, Tables::default(), [BPF, TASK_STACK, TASK_STACK]),
        [TEXT + 0x10, TEXT + 0x20, TEXT + 0x30],
    );
}

#[test]
fn a_stack_that_goes_round_in_a_circle_ends() {
    let mut memory = Pieces::default();
    memory.put_words(TASK_STACK, &[TASK_STACK + 16, BPF, TASK_STACK, BPF]);
    assert_eq!(
        callers(&memory, Tables::default(), [BPF, 0, TASK_STACK]).len(),
        126
    );
}

#[test]
fn a_rule_is_not_remembered_for_code_beyond_its_table() {
    let (module, next) = (TEXT, TEXT + 0x20);
    let mut memory = Pieces::default();
    // The second entry was for code that ran at loading.
    let entries = [module, module + 0x1000].map(|code| (code, [8, 0, 0, 0, 5, 2]));
    memory.put_orc(ADDRESSES, ENTRIES, &entries);
    memory.put_words(TASK_STACK, &[next + 1, 0, BPF + 1]);
    let tables = Tables {
        format: Format::Since6_4,
        tables: vec![Table {
            code: module..next,
            addresses: ADDRESSES,
            entries: ENTRIES,
            count: 2,
        }],
    };
    assert_eq!(
        callers(&memory, tables, [module, TASK_STACK, TASK_STACK + 8]),
        [next, BPF]
    );
}
