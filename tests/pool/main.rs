//! The scan and the index, against a naive model and against real PostgreSQL pools.

mod index;
mod model;
mod real_pools;
mod refusals;
mod scan;
mod scenarios;
