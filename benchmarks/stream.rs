//! Moves an AdamW step's bytes with no arithmetic to speak of: the limit that memory sets.

fn pass(param: &mut [f32], grad: &[f32], first: &mut [f32], second: &mut [f32]) {
    for (((p, g), m), v) in param.iter_mut().zip(grad).zip(first).zip(second) {
        (*p, *m, *v) = (*p + g, *m + g, *v + g);
    }
}

/// # Safety
/// The four arrays must be distinct, and hold `len` values each.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stream(arrays: &[*mut f32; 4], len: usize, threads: usize) {
    // SAFETY: the caller's promise.
    let [p, g, m, v] = arrays.map(|start| {
        unsafe { std::slice::from_raw_parts_mut(start, len) }.chunks_mut(len.div_ceil(threads))
    });
    std::thread::scope(|scope| {
        for (((p, g), m), v) in p.zip(g).zip(m).zip(v) {
            scope.spawn(|| pass(p, g, m, v));
        }
    });
}
