//! Lets loom choose which CPU goes next, before each access to a [`Word`].
//!
//! A word stays what it is, so the table keeps its real size and layout. Loom sees a double of
//! each word, and so learns which accesses conflict. Every order that it tries is sequentially
//! consistent, and a plain field is read and written along with the word before it.

use std::{cell::RefCell, ops::Range, ptr, rc::Rc};

use loom::{
    model::Builder,
    sync::atomic::{AtomicU8, Ordering},
    thread,
};

use crate::word::Word;

/// The most that one race may touch.
const WORDS: usize = 64;

struct Doubles {
    /// Loom lets no thread use an atomic that another has made meanwhile.
    made: Vec<Rc<AtomicU8>>,
    of: Vec<*const Word>,
}

thread_local! {
    /// Loom's threads all run on the test's own. Outside a race there are no doubles.
    static DOUBLES: RefCell<Option<Doubles>> = const { RefCell::new(None) };
    /// The addresses of words that no race writes. Loom would take each read for a conflict.
    pub static CONSTANT: RefCell<Range<usize>> = const { RefCell::new(0..0) };
}

#[inline(never)]
pub fn before_access(word: &Word) {
    if CONSTANT.with_borrow(|range| range.contains(&ptr::from_ref(word).addr())) {
        return;
    }
    let double = DOUBLES.with_borrow_mut(|doubles| {
        let Doubles { made, of } = doubles.as_mut()?;
        let index = of.iter().position(|&known| ptr::eq(known, word)).unwrap_or_else(|| {
            of.push(word);
            of.len() - 1
        });
        Some(made[index].clone())
    });
    if let Some(double) = double {
        double.fetch_add(1, Ordering::Relaxed);
    }
}

/// Which orders are tried.
#[derive(PartialEq)]
pub enum Orders {
    All,
    /// For races that have too many: those with two preemptions, or `LOOM_MAX_PREEMPTIONS`.
    Bounded,
}

/// Runs `cpus` against each other in each order, on a fresh `scene`, and checks the outcome.
pub fn race<S: 'static, const N: usize>(
    orders: Orders,
    scene: fn() -> S,
    cpus: [fn(&S); N],
    check: fn(&S),
) {
    let mut model = Builder::new();
    model.preemption_bound =
        (orders == Orders::Bounded).then(|| model.preemption_bound.unwrap_or(2));
    model.check(move || {
        let scene = Rc::new(scene());
        let made = (0..WORDS).map(|_| Rc::default()).collect();
        DOUBLES.set(Some(Doubles { made, of: Vec::new() }));
        let threads = cpus.map(|cpu| {
            let scene = scene.clone();
            thread::spawn(move || cpu(&scene))
        });
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        DOUBLES.set(None);
        check(&scene);
    });
}
