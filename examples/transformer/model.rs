//! A small causal transformer over bytes. It is ordinary candle code, and knows nothing of ranks.

use candle_core::{D, Module, Result, Tensor};
use candle_nn::ops::{rms_norm_slow, softmax};
use candle_nn::{Embedding, Init, Linear, VarBuilder, embedding, linear, loss};

/// How many bytes the model sees.
pub const CONTEXT: usize = 32;

const BYTES: usize = 256;
const WIDTH: usize = 48;
const HEADS: usize = 4;
const BLOCKS: usize = 2;

pub struct Transformer {
    bytes: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    norm: Norm,
    head: Linear,
}

struct Block {
    attention_norm: Norm,
    query_key_value: Linear,
    mix: Linear,
    mlp_norm: Norm,
    up: Linear,
    down: Linear,
}

/// candle's fused norms have no backward pass.
struct Norm(Tensor);

impl Transformer {
    pub fn new(vars: VarBuilder) -> Result<Self> {
        let block = |index| Block::new(vars.pp("blocks").pp(index));
        Ok(Self {
            bytes: embedding(BYTES, WIDTH, vars.pp("bytes"))?,
            positions: embedding(CONTEXT, WIDTH, vars.pp("positions"))?,
            blocks: (0..BLOCKS).map(block).collect::<Result<_>>()?,
            norm: Norm::new(vars.pp("norm"))?,
            head: linear(WIDTH, BYTES, vars.pp("head"))?,
        })
    }

    /// The mean cross-entropy, in nats, of each byte after the first in rows of `CONTEXT + 1`.
    pub fn loss(&self, passages: &Tensor) -> Result<Tensor> {
        let (input, next) = (passages.narrow(1, 0, CONTEXT)?, passages.narrow(1, 1, CONTEXT)?);
        let future = |at: usize| if at % CONTEXT > at / CONTEXT { f32::NEG_INFINITY } else { 0.0 };
        let mask = Tensor::from_iter((0..CONTEXT * CONTEXT).map(future), passages.device())?;
        let mask = mask.reshape((CONTEXT, CONTEXT))?;

        let mut x = self.bytes.forward(&input)?.broadcast_add(self.positions.embeddings())?;
        for block in &self.blocks {
            x = block.forward(&x, &mask)?;
        }
        let logits = x.apply(&self.norm)?.apply(&self.head)?;
        loss::cross_entropy(&logits.flatten_to(1)?, &next.flatten_all()?)
    }
}

impl Block {
    fn new(vars: VarBuilder) -> Result<Self> {
        Ok(Self {
            attention_norm: Norm::new(vars.pp("attention_norm"))?,
            query_key_value: linear(WIDTH, 3 * WIDTH, vars.pp("query_key_value"))?,
            mix: linear(WIDTH, WIDTH, vars.pp("mix"))?,
            mlp_norm: Norm::new(vars.pp("mlp_norm"))?,
            up: linear(WIDTH, 2 * WIDTH, vars.pp("up"))?,
            down: linear(2 * WIDTH, WIDTH, vars.pp("down"))?,
        })
    }

    fn forward(&self, x: &Tensor, mask: &Tensor) -> Result<Tensor> {
        const HEAD: usize = WIDTH / HEADS;
        let all = x.apply(&self.attention_norm)?.apply(&self.query_key_value)?;
        let all = all.reshape(((), CONTEXT, 3, HEADS, HEAD))?.permute((2, 0, 3, 1, 4))?;
        let part = |index| all.get(index)?.contiguous();
        let scores = (part(0)?.matmul(&part(1)?.t()?)? / (HEAD as f64).sqrt())?;
        let attended = softmax(&scores.broadcast_add(mask)?, D::Minus1)?.matmul(&part(2)?)?;

        let x = (x + attended.transpose(1, 2)?.flatten_from(2)?.apply(&self.mix)?)?;
        &x + x.apply(&self.mlp_norm)?.apply(&self.up)?.relu()?.apply(&self.down)?
    }
}

impl Norm {
    fn new(vars: VarBuilder) -> Result<Self> {
        vars.get_with_hints(WIDTH, "gain", Init::Const(1.0)).map(Self)
    }
}

impl Module for Norm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        rms_norm_slow(x, &self.0, 1e-5)
    }
}
