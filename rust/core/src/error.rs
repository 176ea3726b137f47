use std::fmt::{self, Display};
use std::io;
use std::path::{Path, PathBuf};

/// Everything that can go wrong, sorted by what the caller can do about it.
#[derive(Debug)]
pub enum Error {
    /// A bad value or bad file content.
    Value(String),
    /// A wrong element type.
    Type(String),
    /// A NaN or infinite gradient, or a run that diverged.
    NotFinite(String),
    /// An allocation that the system refused.
    Memory(String),
    /// File trouble.
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        source: io::Error,
    },
    /// Raised by one of the caller's own hooks.
    Caller(Box<dyn std::error::Error + Send + Sync>),
}

/// A value, or the engine's error.
pub type Result<T> = std::result::Result<T, Error>;

/// Called often during long work, on the caller's thread. An error abandons the work.
pub type Poll<'a> = &'a (dyn Fn() -> Result<()> + Sync);

impl Error {
    /// Says where a bad value was found.
    pub fn within(self, place: impl Display) -> Self {
        match self {
            Self::Value(message) => Self::Value(format!("{place}: {message}")),
            Self::Type(message) => Self::Type(format!("{place}: {message}")),
            other => other,
        }
    }

    /// For `map_err` on an operation on `path`.
    pub fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::Io { path: path.to_owned(), source }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Value(text) | Self::Type(text) | Self::NotFinite(text) | Self::Memory(text) => {
                f.write_str(text)
            }
            Self::Io { path, source } => write!(f, "{}: {source}", path.display()),
            Self::Caller(source) => source.fmt(f),
        }
    }
}

impl std::error::Error for Error {}

/// An [`Error::Value`] with a formatted message.
macro_rules! invalid {
    ($($message:tt)*) => { $crate::Error::Value(format!($($message)*)) };
}

/// Returns an [`Error::Value`] unless the condition holds.
macro_rules! ensure {
    ($holds:expr, $($message:tt)*) => {
        let holds: bool = $holds;
        if !holds {
            return Err($crate::error::invalid!($($message)*));
        }
    };
}

/// An enum that users pick from by name.
macro_rules! choice {
    ($(#[$doc:meta])* $name:ident for $setting:literal {
        $($(#[$variant_doc:meta])* $variant:ident = $text:literal),+ $(,)?
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $($(#[$variant_doc])* #[serde(rename = $text)] $variant),+
        }

        impl $name {
            /// Every choice, in order.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// As users spell it.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $text),+ }
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                match text {
                    $($text => Ok(Self::$variant),)+
                    _ => Err($crate::error::invalid!(
                        "{} must be one of {:?}, got {text:?}", $setting, [$($text),+]
                    )),
                }
            }
        }
    };
}

pub(crate) use {choice, ensure, invalid};
