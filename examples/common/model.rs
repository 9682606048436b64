//! A small language model that predicts a byte from the bytes before it. It is plain arithmetic on
//! slices, and knows nothing of ranks.
//!
//! All weights lie in one slice, a layer after another, and so do their gradients. The layers'
//! outputs lie on a *tape*. The backward pass overwrites each output with the loss's gradient with
//! respect to it, which is what the layer that produced it needs next.

use std::ops::Range;

/// How many bytes the model sees.
pub const CONTEXT: usize = 8;

const BYTES: usize = 256;
const EMBEDDING: usize = 24;
const HIDDEN: usize = 192;

/// The width of each layer's output. Layer 0 embeds the bytes, and the others are dense.
const WIDTHS: [usize; 4] = [CONTEXT * EMBEDDING, HIDDEN, HIDDEN, BYTES];

pub const LAYERS: usize = WIDTHS.len();
pub const NAMES: [&str; LAYERS] = ["embedding", "lower", "upper", "head"];

/// Some bytes, and the one that follows them.
#[derive(Clone, Copy)]
pub struct Example {
    pub context: [u8; CONTEXT],
    pub next: u8,
}

/// Where the weights of `layer` lie. A dense layer has a row for each input, then one of biases.
pub fn weights_of(layer: usize) -> Range<usize> {
    if layer == 0 {
        return 0..BYTES * EMBEDDING;
    }
    let start = weights_of(layer - 1).end;
    start..start + (WIDTHS[layer - 1] + 1) * WIDTHS[layer]
}

/// The same random weights every time, scaled so that each layer keeps its input's variance.
pub fn initial_weights() -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(0);
    let mut weights = Vec::new();
    for layer in 0..LAYERS {
        let inputs = if layer == 0 { 2 } else { WIDTHS[layer - 1] };
        let bound = (6.0 / inputs as f32).sqrt();
        weights.extend(weights_of(layer).map(|_| bound * (2.0 * random.f32() - 1.0)));
    }
    weights
}

/// The length of a tape for so many examples.
pub fn tape_len(examples: usize) -> usize {
    examples * WIDTHS.iter().sum::<usize>()
}

/// Returns the examples' cross-entropy in nats, summed and multiplied by `scale`, and leaves the
/// tape ready for [`backward`].
pub fn forward(weights: &[f32], examples: &[Example], scale: f32, tape: &mut [f32]) -> f32 {
    let mut loss = 0.0;
    for (example, tape) in examples.iter().zip(tape.chunks_exact_mut(tape_len(1))) {
        let (_, embedded) = ends(0, tape);
        for (vector, &byte) in embedded.chunks_exact_mut(EMBEDDING).zip(&example.context) {
            vector.copy_from_slice(&weights[embedding_of(byte)]);
        }
        for layer in 1..LAYERS {
            let (input, output) = ends(layer, tape);
            let (rows, biases) = weights[weights_of(layer)].split_at(input.len() * output.len());
            output.copy_from_slice(biases);
            for (&x, row) in input.iter().zip(rows.chunks_exact(output.len())) {
                if passes(layer, x) {
                    add_scaled(output, x, row);
                }
            }
        }
        let (_, logits) = ends(LAYERS - 1, tape);
        loss += cross_entropy(logits, example.next, scale);
    }
    loss
}

/// Writes the gradient of one layer. Call it for each layer, from the last to the first.
///
/// `weights` and `gradient` are that layer's alone.
pub fn backward(
    layer: usize,
    weights: &[f32],
    examples: &[Example],
    tape: &mut [f32],
    gradient: &mut [f32],
) {
    gradient.fill(0.0);
    for (example, tape) in examples.iter().zip(tape.chunks_exact_mut(tape_len(1))) {
        let (input, slopes) = ends(layer, tape);
        if layer == 0 {
            for (vector, &byte) in slopes.chunks_exact(EMBEDDING).zip(&example.context) {
                add_scaled(&mut gradient[embedding_of(byte)], 1.0, vector);
            }
            continue;
        }
        let (row_gradients, bias_gradients) = gradient.split_at_mut(input.len() * slopes.len());
        add_scaled(bias_gradients, 1.0, slopes);
        let rows =
            weights.chunks_exact(slopes.len()).zip(row_gradients.chunks_exact_mut(slopes.len()));
        for (x, (row, row_gradient)) in input.iter_mut().zip(rows) {
            if passes(layer, *x) {
                add_scaled(row_gradient, *x, slopes);
                *x = dot(row, slopes);
            } else {
                *x = 0.0;
            }
        }
    }
}

/// One step of gradient descent. A steep gradient is clipped, so that no text makes it diverge.
pub fn descend(weights: &mut [f32], gradient: &[f32], rate: f32) {
    const MAX_NORM: f32 = 2.0;
    let norm = dot(gradient, gradient).sqrt();
    add_scaled(weights, -rate * (MAX_NORM / norm).min(1.0), gradient);
}

/// The input and the output of `layer` on one example's tape.
fn ends(layer: usize, tape: &mut [f32]) -> (&mut [f32], &mut [f32]) {
    let (before, after) = tape.split_at_mut(WIDTHS[..layer].iter().sum());
    let input_start = WIDTHS[..layer.saturating_sub(1)].iter().sum();
    (&mut before[input_start..], &mut after[..WIDTHS[layer]])
}

fn embedding_of(byte: u8) -> Range<usize> {
    let start = usize::from(byte) * EMBEDDING;
    start..start + EMBEDDING
}

/// Whether `layer` sees its input `x`: there is a ReLU between each two dense layers.
fn passes(layer: usize, x: f32) -> bool {
    layer == 1 || x > 0.0
}

/// Returns the scaled loss, and replaces `logits` with its gradient.
fn cross_entropy(logits: &mut [f32], next: u8, scale: f32) -> f32 {
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let shortfall = largest - logits[usize::from(next)];
    // The floor keeps out subnormal numbers, which are slow.
    logits.iter_mut().for_each(|logit| *logit = (*logit - largest).max(-40.0).exp());
    let total: f32 = logits.iter().sum();
    logits.iter_mut().for_each(|odds| *odds *= scale / total);
    logits[usize::from(next)] -= scale;
    scale * (total.ln() + shortfall)
}

fn add_scaled(sums: &mut [f32], factor: f32, terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
}

/// Keeps several sums, so that the compiler may use vector instructions.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0; 16];
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    for (a, b) in a.iter().zip(b) {
        sums.iter_mut().zip(a.iter().zip(b)).for_each(|(sum, (a, b))| *sum += a * b);
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}
