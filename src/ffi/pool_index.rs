//! pool_index
