//! Makes, opens and trains kizzasi-tokenizer's `TrainableContinuousTokenizer`.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use kizzasi_tokenizer::TrainableContinuousTokenizer as Tokenizer;
use ndarray::Array1;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Prepared;
use crate::bits::of_all;
use crate::records::TrainingFields;

const MODEL_VERSION: &str = "1.0.0";

fn weights(tokenizer: &Tokenizer) -> Result<Value> {
    Ok(json!({
        "encoder": of_all(tokenizer.get_encoder_weights()?),
        "decoder": of_all(tokenizer.get_decoder_weights()?),
    }))
}

#[derive(Deserialize)]
pub struct Fresh {
    input_dim: usize,
    embed_dim: usize,
    out: PathBuf,
}

impl Fresh {
    pub fn save(self) -> Result<Value> {
        let tokenizer = Tokenizer::new(self.input_dim, self.embed_dim)?;
        tokenizer.save_checkpoint(self.out, MODEL_VERSION, None, None)?;
        weights(&tokenizer)
    }
}

#[derive(Deserialize)]
pub struct Opening {
    checkpoint: PathBuf,
}

impl Opening {
    pub fn open(self) -> Result<Value> {
        weights(&Tokenizer::load_checkpoint(self.checkpoint)?)
    }
}

#[derive(Deserialize)]
pub struct Training {
    checkpoint: PathBuf,
    /// A file of rows of little-endian f32.
    rows: PathBuf,
    config: TrainingFields,
    out: Option<PathBuf>,
}

impl Training {
    fn load(&self) -> Result<(Tokenizer, Vec<Array1<f32>>)> {
        let tokenizer = Tokenizer::load_checkpoint(&self.checkpoint)?;
        let rows = fs::read(&self.rows)?
            .chunks_exact(4 * tokenizer.input_dim())
            .map(|row| row.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect())
            .collect();
        Ok((tokenizer, rows))
    }

    pub fn run(self) -> Result<Value> {
        let ((tokenizer, rows), config) = (self.load()?, self.config.config());
        let loss = tokenizer.train(&rows, &config)?;
        let metrics = tokenizer.evaluate(&rows)?;
        let mut reply = weights(&tokenizer)?;
        reply["loss"] = json!(of_all(loss));
        reply["metrics"] = json!(of_all([metrics.mse, metrics.mae, metrics.snr_db, metrics.rmse]));
        if let Some(out) = self.out {
            tokenizer.save_checkpoint(out, MODEL_VERSION, Some(config), Some(metrics))?;
        }
        Ok(reply)
    }

    pub fn prepare(self) -> Result<Prepared> {
        let ((tokenizer, rows), config) = (self.load()?, self.config.config());
        Ok(Box::new(move || Ok(tokenizer.train(&rows, &config).map(drop)?)))
    }
}
