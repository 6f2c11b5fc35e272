use super::example::*;
use super::symbol_file::SymbolFile;
use super::{Kernel, Missing, orc};

#[test]
fn the_symbol_table_of_each_release_is_found() {
    for release in [
        Release::V6_1,
        Release::V6_12,
        Release::V6_15,
        Release::WithoutBase,
    ] {
        let kernel = Kernel::find(&guest(release), None).unwrap();
        let name = |offset| kernel.name_at(TEXT + offset);
        assert_eq!(name(0x2ff).unwrap(), "function_2", "{release:?}");
        assert_eq!(name(0x300).unwrap(), "function_3");
        assert_eq!(name(0x4_0000).unwrap(), "long".repeat(50));
        assert_eq!(name(0x4_0100).unwrap(), "(a):b_<c>??");
        assert_eq!(kernel.name_at(DATA + 8), None);
        let tables = kernel.unwind_tables();
        assert_eq!(
            tables.format == orc::Format::Before6_4,
            release == Release::V6_1
        );
        assert_eq!(tables.tables[0].count, 16);
    }
}

#[test]
fn a_pointer_to_data_is_no_caller() {
    let kernel = Kernel::find(&guest(Release::V6_12), None).unwrap();
    let (function, bpf) = (TEXT + 0x310, MODULE + 0x10_0000);
    assert_eq!(
        kernel.without_false_caller(&[function, DATA + 8]),
        [function]
    );
    // Where the vCPU is needs no guessing, and code outside the image may lack a name.
    for stack in [&[][..], &[DATA], &[bpf, function], &[function, bpf]] {
        assert_eq!(kernel.without_false_caller(stack), stack);
    }
}

#[test]
fn a_table_that_straddles_two_blocks_is_found() {
    // With the second, only the addresses reach into the next block.
    for before_the_end in [4000, 9000] {
        let mut memory = guest(Release::V6_12);
        memory.0[0].1 = read_only_data(Release::V6_12, (2 << 20) - before_the_end);
        assert!(Kernel::find(&memory, None).unwrap().has_orc());
    }
}

#[test]
fn modules_come_and_go() {
    let (bare, mut memory) = (guest(Release::V6_12), guest(Release::V6_12));
    let mut kernel = Kernel::find(&memory, None).unwrap();
    load_module(&mut memory, MODULE_LIST);
    assert!(kernel.refresh_modules(&memory) && !kernel.refresh_modules(&memory));
    assert_eq!(kernel.name_at(MODULE + 0x107f).unwrap(), "fuse_read [fuse]");
    assert_eq!(kernel.name_at(MODULE + 0x1080), None);
    assert_eq!(kernel.unwind_tables().tables[1].addresses, MODULE + 0x5000);

    assert!(kernel.refresh_modules(&bare));
    assert_eq!(kernel.name_at(MODULE + 0x107f), None);
}

#[test]
fn a_list_of_modules_that_goes_round_in_a_circle_ends() {
    let mut memory = guest(Release::V6_12);
    load_module(&mut memory, MODULE + 8);
    assert!(
        Kernel::find(&memory, None)
            .unwrap()
            .refresh_modules(&memory)
    );
}

#[test]
fn damaged_tables_give_other_names_or_none() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut intact, mut found) = (guest(Release::V6_12), 0);
    load_module(&mut intact, MODULE_LIST);
    assert_eq!(
        profile(&intact).unwrap(),
        ["fuse_read [fuse]", "function_2", "function_1"]
    );
    for _ in 0..30 {
        let mut memory = intact.clone();
        for (_, piece) in &mut memory.0 {
            let place = random.usize(piece.len().saturating_sub(20_000)..piece.len());
            piece[place] = random.u8(..);
        }
        found += usize::from(profile(&memory).is_ok());
    }
    assert!((1..30).contains(&found), "{found}");
}

#[test]
fn a_file_overrides_the_names_and_follows_kaslr() {
    let file = "Symbols of my kernel\r\nffffffff81000000 T _text\r\n0xFFFFFFFF81000200\tt  mine\r\n\
                ffffffff81050000 T _etext\r\nffffffffc0124000 t stale\t[fuse]\r\n";
    let file = SymbolFile::parse(file).unwrap();
    let mut memory = guest(Release::V6_12);
    let kernel = Kernel::find(&memory, Some(&file)).unwrap();
    assert_eq!(kernel.name_at(TEXT + 0x300).unwrap(), "mine");
    assert_eq!(kernel.name_at(MODULE + 0x1000), None);
    assert!(kernel.has_orc() && kernel.differs_from_file);

    memory.0.remove(0);
    assert_eq!(Kernel::find(&memory, None).err(), Some(Missing::Symbols));
    let kernel = Kernel::find(&memory, Some(&file)).unwrap();
    assert_eq!(kernel.name_at(TEXT + 0x300).unwrap(), "mine");
    assert_eq!(
        Kernel::find(&Pieces::default(), None).err(),
        Some(Missing::Image)
    );
}

#[test]
fn a_file_of_another_build_is_noticed_although_its_code_ends_in_the_same_place() {
    for (drift, differs) in [(0, false), (0x40, true)] {
        let line = |n: u64| format!("{:x} t f{n}\n", TEXT + 0x100 * n + drift * (n / 900));
        let ends = format!("{TEXT:x} T _text\n{:x} T _etext\n", TEXT + 0x4_0200);
        let file = SymbolFile::parse(&(ends + &String::from_iter((1..1000).map(line)))).unwrap();
        let kernel = Kernel::find(&guest(Release::V6_12), Some(&file)).unwrap();
        assert_eq!(kernel.differs_from_file, differs);
    }
}
