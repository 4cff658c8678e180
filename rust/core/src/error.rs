//! The error type of the crate.

/// The reason that a call failed. A failed call leaves all state unchanged.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Invalid input, with the indices of its round and expert if they are known.
    #[error("{reason}")]
    Input { round: Option<usize>, expert: Option<usize>, reason: String },
    /// The progress callback requested cancellation.
    #[error("the computation was interrupted")]
    Interrupted,
    /// The allocator cannot provide `byte_count` bytes.
    #[error("unable to allocate {byte_count} bytes of working memory")]
    OutOfMemory { byte_count: usize },
}

/// The error is boxed so that a `Result<()>` fits in one register.
pub type Result<T> = std::result::Result<T, Box<Error>>;

impl Error {
    #[cold]
    pub fn invalid_input(reason: impl Into<String>) -> Box<Self> {
        Box::new(Self::Input { round: None, expert: None, reason: reason.into() })
    }

    #[cold]
    pub(crate) fn invalid_expert(expert: usize, reason: impl Into<String>) -> Box<Self> {
        Box::new(Self::Input { round: None, expert: Some(expert), reason: reason.into() })
    }

    /// Sets the round index of an input error. Other errors are returned unchanged.
    #[cold]
    pub fn with_round(mut self: Box<Self>, index: usize) -> Box<Self> {
        if let Self::Input { round, .. } = &mut *self {
            *round = Some(index);
        }
        self
    }
}
