//! Finding the buffers of truncated or dropped relations.
