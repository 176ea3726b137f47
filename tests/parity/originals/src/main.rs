//! Calls the published crates on behalf of the parity tests and benchmarks.
//!
//! Each line of input is a request, `{"name": arguments}`, and gets one line in reply: `{"Ok": ...}`
//! or `{"Err": "message"}`.

mod adamw;
mod bits;
mod records;
mod tokenizer;

use std::io;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    BuildExample(records::ExampleRecipe),
    BuildTrainingConfig(records::TrainingFields),
    BuildBatchConfig(records::BatchFields),
    Presets {},
    Read(records::Text),
    Adamw(adamw::Trajectory),
    NewTokenizer(tokenizer::Fresh),
    OpenTokenizer(tokenizer::Opening),
    TrainTokenizer(tokenizer::Training),
    PrepareSteps(adamw::Steps),
    PrepareTraining(tokenizer::Training),
    RunPrepared {},
}

/// Work whose inputs are already in memory, so that a benchmark times nothing else.
type Prepared = Box<dyn FnMut() -> Result<()>>;

fn answer(line: &str, prepared: &mut Option<Prepared>) -> Result<Value> {
    match serde_json::from_str(line)? {
        Request::BuildExample(recipe) => return recipe.build(),
        Request::BuildTrainingConfig(fields) => return fields.build(),
        Request::BuildBatchConfig(fields) => return fields.build(),
        Request::Presets {} => return records::presets(),
        Request::Read(text) => return text.read(),
        Request::Adamw(trajectory) => return trajectory.run(),
        Request::NewTokenizer(fresh) => return fresh.save(),
        Request::OpenTokenizer(opening) => return opening.open(),
        Request::TrainTokenizer(training) => return training.run(),
        Request::PrepareSteps(steps) => *prepared = Some(steps.prepare()?),
        Request::PrepareTraining(training) => *prepared = Some(training.prepare()?),
        Request::RunPrepared {} => prepared.as_mut().context("nothing is prepared")?()?,
    }
    Ok(Value::Null)
}

fn main() -> Result<()> {
    let mut prepared = None;
    for line in io::stdin().lines() {
        let reply = answer(&line?, &mut prepared).map_err(|error| error.to_string());
        println!("{}", serde_json::to_string(&reply)?);
    }
    Ok(())
}
