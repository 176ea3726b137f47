//! The three records as immutable Python classes.

use std::path::PathBuf;

use ferrostep_core::records::{self as core, Record};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyMapping, PyString, PyTuple, PyType};

use crate::arguments::read;
use crate::errors::{OrRaise, wrong_type};
use crate::examples::labels::{label_names, route_name};

/// A message about an unknown key that names the nearest field.
#[pyfunction]
pub fn unknown_field_message(key: &str, fields: Vec<String>) -> String {
    core::suggest(key, &fields.iter().map(String::as_str).collect::<Vec<_>>())
}

/// A field as Python would write it, with the shortest digits and long vectors cut short.
fn show(value: &serde_json::Value, py: Python) -> PyResult<String> {
    use serde_json::Value;
    Ok(match value {
        Value::Null => "None".into(),
        Value::Bool(is) => if *is { "True" } else { "False" }.into(),
        Value::String(text) => PyString::new(py, text).repr()?.to_string(),
        Value::Array(items) => {
            let shown = items
                .iter()
                .take(8)
                .map(|item| show(item, py))
                .collect::<PyResult<Vec<_>>>()?
                .join(", ");
            if items.len() > 8 {
                format!("[{shown}, ... {} in all]", items.len())
            } else {
                format!("[{shown}]")
            }
        }
        other => other.to_string(),
    })
}

/// For a record to which it makes no difference whether a field was given.
fn ignore<T>(_: &mut T, _: &str) {}

/// A field's own reader, or else the one for its type.
macro_rules! or_read {
    () => {
        read
    };
    ($reader:expr) => {
        $reader
    };
}

fn route(_: &str, value: &Bound<PyAny>) -> PyResult<Option<String>> {
    route_name(value)
}

fn weight(field: &str, value: &Bound<PyAny>) -> PyResult<f32> {
    Ok(read::<Option<f32>>(field, value)?.unwrap_or(1.0))
}

/// Declares a class with a getter per field and the methods that all records share.
macro_rules! record {
    (
        $(#[$doc:meta])* $name:ident from $blank:expr, requiring $required:expr, noting $note:expr, pickled by $pickle:expr;
        $($(#[$field_doc:meta])* $field:ident: $type:ty $(= $reader:expr)?,)+ ; $($methods:tt)*
    ) => {
        $(#[$doc])*
        #[pyclass(frozen, eq, module = "ferrostep")]
        #[derive(PartialEq)]
        pub struct $name(pub core::$name);

        impl $name {
            fn checked(record: core::$name) -> PyResult<Self> {
                record.validate().or_raise().map(|()| Self(record))
            }

            /// Returns whether there is such a field.
            fn set(record: &mut core::$name, key: &str, value: &Bound<PyAny>) -> PyResult<bool> {
                match key {
                    $(stringify!($field) => record.$field = or_read!($($reader)?)(key, value)?,)+
                    _ => return Ok(false),
                }
                $note(record, key);
                Ok(true)
            }

            fn with_keywords(mut record: core::$name, fields: Option<&Bound<PyDict>>) -> PyResult<Self> {
                for (key, value) in fields.into_iter().flatten() {
                    let key = key.cast::<PyString>()?.to_str()?;
                    if !Self::set(&mut record, key, &value)? {
                        return Err(PyTypeError::new_err(core::suggest(key, core::$name::FIELDS)));
                    }
                }
                Self::checked(record)
            }
        }

        // PyO3 would give the getter `reward` and the method `get_reward` one symbol, hence `own_`.
        pastey::paste! { #[pymethods]
        impl $name {
            $(
                $(#[$field_doc])*
                #[getter($field)]
                fn [<own_ $field>](&self) -> $type {
                    Clone::clone(&self.0.$field)
                }
            )+

            /// A copy with these fields changed.
            #[pyo3(signature = (**fields))]
            fn replace(&self, fields: Option<&Bound<PyDict>>) -> PyResult<Self> {
                Self::with_keywords(self.0.clone(), fields)
            }

            /// The text that `serde_json::to_string` gives for the original struct.
            fn to_json(&self) -> String {
                self.0.to_json()
            }

            /// Read JSON text or bytes. Fields that have a default may be left out.
            #[classmethod]
            fn from_json(_class: &Bound<PyType>, text: &Bound<PyAny>) -> PyResult<Self> {
                let bytes = match (text.cast::<PyString>(), text.cast::<PyBytes>()) {
                    (Ok(text), _) => text.to_str()?.as_bytes(),
                    (_, Ok(bytes)) => bytes.as_bytes(),
                    _ => return Err(wrong_type("the JSON", "str or bytes", text)),
                };
                core::$name::from_json(bytes).or_raise().map(Self)
            }

            /// Read a JSON file that holds one record.
            #[classmethod]
            fn read(_class: &Bound<PyType>, path: PathBuf) -> PyResult<Self> {
                core::$name::read(&path).or_raise().map(Self)
            }

            /// The fields, in the original's order.
            fn to_dict<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
                let fields = PyDict::new(py);
                $(fields.set_item(stringify!($field), &self.0.$field)?;)+
                Ok(fields)
            }

            /// The inverse of `to_dict`, with the same rules for keys as `from_json`.
            #[classmethod]
            fn from_dict(_class: &Bound<PyType>, fields: &Bound<PyAny>) -> PyResult<Self> {
                let fields = fields.cast::<PyMapping>().map_err(|_| wrong_type("the fields", "a dict", fields))?;
                let owned: Vec<String> = read("the keys", fields.keys()?.as_any())?;
                let keys: Vec<&str> = owned.iter().map(String::as_str).collect();
                core::$name::check_keys(&keys).or_raise()?;
                let required: &[&str] = &$required;
                if let Some(field) = required.iter().find(|field| !keys.contains(field)) {
                    return Err(pyo3::exceptions::PyValueError::new_err(format!("missing field `{field}`")));
                }
                let mut record = $blank;
                for key in keys {
                    let value = fields.get_item(key)?;
                    if !(value.is_none() && matches!(key, "context" | "tags")) {
                        Self::set(&mut record, key, &value)?;
                    }
                }
                Self::checked(record)
            }

            fn __repr__(&self, py: Python) -> PyResult<String> {
                let json: serde_json::Value = serde_json::from_str(&self.0.to_json()).expect("our own JSON");
                let fields = [$(format!("{}={}", stringify!($field), show(&json[stringify!($field)], py)?)),+];
                Ok(format!("{}({})", stringify!($name), fields.join(", ")))
            }

            fn __hash__(&self, py: Python) -> PyResult<isize> {
                let frozen = |value: Bound<PyAny>| match value.cast::<pyo3::types::PyList>() {
                    Ok(list) => list.to_tuple().hash(),
                    Err(_) => value.hash(),
                };
                PyTuple::new(py, self.to_dict(py)?.values().iter().map(frozen).collect::<PyResult<Vec<_>>>()?)?.hash()
            }

            fn __reduce__<'py>(slf: &Bound<'py, Self>) -> PyResult<(Bound<'py, PyAny>, (String,))> {
                Ok((slf.get_type().getattr("from_json")?, ($pickle(&slf.get().0),)))
            }

            $($methods)*
        } }
    };
}

record! {
    /// AdamW's settings and the length of a run: kizzasi-tokenizer's `TrainingConfig`. Immutable.
    ///
    /// Example:
    ///     >>> import ferrostep as fs
    ///     >>> config = fs.TrainingConfig(learning_rate=0.01).replace(num_epochs=5)
    ///     >>> fs.TrainingConfig.from_json(config.to_json()).num_epochs
    ///     5
    TrainingConfig from core::TrainingConfig::default(), requiring [], noting ignore, pickled by Record::to_json;
    /// The step size.
    learning_rate: f64,
    /// Decoupled decay: each step shrinks a weight by `learning_rate * weight_decay` of itself.
    weight_decay: f64,
    /// The decay of the gradient's running mean.
    beta1: f64,
    /// The decay of the squared gradient's running mean.
    beta2: f64,
    /// Added to the denominator, outside the square root.
    eps: f64,
    /// Passes over the data.
    num_epochs: usize,
    /// Examples in a step.
    batch_size: usize,
    ;

    #[new]
    #[pyo3(
        signature = (**fields),
        text_signature = "(*, learning_rate=0.001, weight_decay=0.0001, beta1=0.9, beta2=0.999, eps=1e-08, num_epochs=100, batch_size=32)"
    )]
    fn new(fields: Option<&Bound<PyDict>>) -> PyResult<Self> {
        Self::with_keywords(core::TrainingConfig::default(), fields)
    }
}

record! {
    /// How examples are batched: ruvector-sona's `BatchConfig`. Immutable.
    ///
    /// In training, `batch_size` and `epochs` follow the `TrainingConfig` unless they are given.
    ///
    /// Example:
    ///     >>> import ferrostep as fs
    ///     >>> batching = fs.BatchConfig.for_data_size("small")
    ///     >>> batching.batch_size, batching.epochs
    ///     (16, 5)
    BatchConfig from core::BatchConfig::blank(), requiring [],
        noting core::BatchConfig::mark_given, pickled by core::BatchConfig::to_given_json;
    /// Examples in a batch, over all ranks.
    batch_size: usize,
    /// Whether each epoch has a new random order.
    shuffle: bool,
    /// Whether a short last batch is left out.
    drop_last: bool,
    /// Passes over the data, when training.
    epochs: usize,
    /// Training stops after this many epochs without improvement, and keeps the best weights.
    early_stopping_patience: Option<usize>,
    /// The fraction by which the loss must fall to count as an improvement.
    min_quality_improvement: f32,
    ;

    #[new]
    #[pyo3(
        signature = (**fields),
        text_signature = "(*, batch_size=32, shuffle=True, drop_last=False, epochs=1, early_stopping_patience=None, min_quality_improvement=0.001)"
    )]
    fn new(fields: Option<&Bound<PyDict>>) -> PyResult<Self> {
        Self::with_keywords(core::BatchConfig::blank(), fields)
    }

    /// All rows in one batch, once, in order.
    #[staticmethod]
    fn single_pass() -> Self {
        Self(core::BatchConfig::single_pass())
    }

    /// The original's preset for "tiny", "small", "medium", "large" or "massive" data: under 100,
    /// 1,000, 10,000 or 100,000 examples, or more.
    #[staticmethod]
    fn for_data_size(hint: &Bound<PyAny>) -> PyResult<Self> {
        let hint = read::<String>("the size hint", hint)?.to_lowercase().parse().or_raise()?;
        Ok(Self(core::BatchConfig::for_data_size(hint)))
    }
}

record! {
    /// An embedding and how well it went: ruvector-sona's `TrainingExample`.
    ///
    /// Immutable: each `with_*` method returns a new example. Numbers are stored as float32.
    ///
    /// Example:
    ///     >>> import ferrostep as fs
    ///     >>> example = fs.TrainingExample([0.1, 0.2], quality=0.5).with_route("small")
    ///     >>> example.route, example.get_reward()
    ///     ('small', 0.5)
    TrainingExample from core::TrainingExample::new(Vec::new(), 0.0), requiring ["embedding", "quality"],
        noting ignore, pickled by Record::to_json;
    /// The input vector.
    embedding: Vec<f32>,
    /// Another input vector, if there is one.
    activations: Option<Vec<f32>>,
    /// Attention weights, if there are any.
    attention: Option<Vec<f32>>,
    /// How good the outcome was, from 0 to 1.
    quality: f32,
    /// A reward of any size, if there is one.
    reward: Option<f32>,
    /// The route that was taken, if any.
    route: Option<String> = route,
    /// Free-form context strings.
    context: Vec<String> = label_names,
    /// The example's importance, at least 0.
    weight: f32 = weight,
    /// Labels to filter by.
    tags: Vec<String> = label_names,
    ;

    #[new]
    #[pyo3(
        signature = (embedding, quality, **fields),
        text_signature = "(embedding, quality, *, activations=None, attention=None, reward=None, route=None, context=(), weight=1.0, tags=())"
    )]
    fn new(embedding: &Bound<PyAny>, quality: &Bound<PyAny>, fields: Option<&Bound<PyDict>>) -> PyResult<Self> {
        Self::with_keywords(core::TrainingExample::new(read("embedding", embedding)?, read("quality", quality)?), fields)
    }

    /// A copy with these activations.
    fn with_activations(&self, activations: &Bound<PyAny>) -> PyResult<Self> {
        Self::checked(self.0.clone().with_activations(read("activations", activations)?))
    }

    /// A copy with these attention weights.
    fn with_attention(&self, attention: &Bound<PyAny>) -> PyResult<Self> {
        Self::checked(self.0.clone().with_attention(read("attention", attention)?))
    }

    /// A copy with this reward.
    fn with_reward(&self, reward: &Bound<PyAny>) -> PyResult<Self> {
        Self::checked(self.0.clone().with_reward(read("reward", reward)?))
    }

    /// A copy with this route.
    fn with_route(&self, route: &Bound<PyAny>) -> PyResult<Self> {
        Ok(Self(core::TrainingExample { route: route_name(route)?, ..self.0.clone() }))
    }

    /// A copy with this weight.
    fn with_weight(&self, weight: &Bound<PyAny>) -> PyResult<Self> {
        Self::checked(self.0.clone().with_weight(read("weight", weight)?))
    }

    /// A copy with one more context string.
    fn with_context(&self, context: &Bound<PyAny>) -> PyResult<Self> {
        Ok(Self(self.0.clone().with_context(read::<String>("context", context)?)))
    }

    /// A copy with one more tag.
    fn with_tag(&self, tag: &Bound<PyAny>) -> PyResult<Self> {
        Ok(Self(self.0.clone().with_tag(read::<String>("tag", tag)?)))
    }

    /// The activations, or else the embedding.
    fn get_activations(&self) -> &[f32] {
        self.0.get_activations()
    }

    /// The attention weights, or else 64 values of 1/64.
    fn get_attention(&self) -> &[f32] {
        self.0.get_attention()
    }

    /// The reward, or else the quality.
    fn get_reward(&self) -> f32 {
        self.0.get_reward()
    }
}
