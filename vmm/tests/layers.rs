//! Keeps the VMM's modules in layers, so that there is no cycle among them.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};

/// A module may use only those in earlier rows. `docs/architecture.md` says what each is for.
const LAYERS: &[&[&str]] = &[
    &["base"],
    &["hv"],
    &["block", "network", "share"],
    &["devices"],
    &["boot"],
    &["machine"],
    &["migration", "profiler"],
    &["monitor"],
    &["config", "command"],
    &["host"],
    &["launch", "selftest"],
    &["cli", "fuzz"],
];

/// Adds each name that a path in `tokens` takes from the crate's root, which is `depth` modules up.
fn find_uses(tokens: TokenStream, depth: usize, found: &mut BTreeSet<String>) {
    let tokens = Vec::from_iter(tokens.into_iter().filter(|it| it.to_string() != ":"));
    let is = |at: Option<usize>, word: &str| at.is_some_and(|at| tokens[at].to_string() == word);
    // How many modules the path so far has climbed.
    let mut climbed = 0;
    for (at, token) in tokens.iter().enumerate() {
        let up = std::mem::take(&mut climbed);
        match token {
            TokenTree::Ident(name) if name == "crate" => climbed = depth,
            TokenTree::Ident(name) if name == "super" => climbed = up + 1,
            TokenTree::Ident(name) if up >= depth => _ = found.insert(name.to_string()),
            TokenTree::Punct(_) if up >= depth => _ = found.insert(token.to_string()),
            TokenTree::Group(list) if up > 0 => {
                // In `super::{a, b}` each item goes on from there.
                for item in list.stream().to_string().split(',') {
                    let first = item.split(':').next().unwrap().trim();
                    assert_ne!(first, "super", "spell that path from `crate`");
                    if up >= depth && is_a_layer(first) {
                        found.insert(first.into());
                    }
                }
            }
            TokenTree::Group(group) => {
                let is_module = is(at.checked_sub(2), "mod");
                find_uses(group.stream(), depth + usize::from(is_module), found);
            }
            _ => {}
        }
    }
}

fn layer(module: &str) -> Option<usize> {
    LAYERS.iter().position(|row| row.contains(&module))
}

fn is_a_layer(name: &str) -> bool {
    layer(name).is_some()
}

fn uses(source: &str, depth: usize) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    find_uses(source.parse().unwrap(), depth, &mut found);
    found
}

fn check(module: &str, folder: &Path, depth: usize, faults: &mut Vec<String>) {
    for path in fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()) {
        if path.is_dir() {
            check(module, &path, depth + 1, faults);
        } else if path.extension().is_some_and(|it| it == "rs") {
            // A test file is the module `tests` of the one that it is named for.
            let name = path.file_stem().unwrap().to_str().unwrap();
            let depth = depth + usize::from(name != "mod") + usize::from(name.ends_with("_test"));
            for used in uses(&fs::read_to_string(&path).unwrap(), depth) {
                if used != module && !(is_a_layer(&used) && layer(&used) < layer(module)) {
                    faults.push(format!("{} uses {used}", path.display()));
                }
            }
        }
    }
}

#[test]
fn each_module_uses_only_the_layers_below_it() {
    let mut faults = Vec::new();
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap() {
        let path = entry.unwrap().path();
        match path.file_name().unwrap().to_str().unwrap() {
            "lib.rs" | "main.rs" => {}
            module if is_a_layer(module) => check(module, &path, 1, &mut faults),
            other => faults.push(format!("{other} is in no layer")),
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn the_check_sees_each_way_to_name_another_layer() {
    let source = r#"
        use crate::cli::Args;
        use crate::{boot::{Image, Kernel}, host};
        use super::super::machine::Machine;
        use super::sibling;
        /// Not [`crate::share`].
        pub(crate) fn f() { println!("{} crate::block", crate::monitor::X); }
        mod inner { use super::super::sibling; use crate::*; }
    "#;
    let found = Vec::from_iter(uses(source, 2));
    assert_eq!(found, ["*", "boot", "cli", "host", "machine", "monitor"]);
}
