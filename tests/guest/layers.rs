//! `layers-rs N`: five functions with unequal shares, for about 50 N instructions.

use std::hint::black_box;

#[inline(always)]
fn churn(rounds: u64) {
    let mut round = 0;
    while round < rounds {
        round = black_box(round) + 1;
    }
}

trait Task {
    fn second(&self);
}

struct Job(u64);

impl Task for Job {
    #[inline(never)]
    fn second(&self) {
        churn(self.0 * 3);
        third(self.0);
        black_box(self);
    }
}

#[inline(never)]
fn first(scale: u64) {
    churn(scale * 4);
    black_box(&Job(scale) as &dyn Task).second();
    fourth(scale, fifth);
}

#[inline(never)]
fn third(scale: u64) {
    churn(scale * 2);
}

#[inline(never)]
fn fourth(scale: u64, then: impl Fn(u64)) {
    churn(scale * 3 / 2);
    then(scale);
    black_box(scale);
}

#[inline(never)]
fn fifth(scale: u64) {
    churn(scale);
}

fn main() {
    let scale = std::env::args().nth(1).and_then(|it| it.parse().ok());
    first(scale.unwrap_or(0));
}
